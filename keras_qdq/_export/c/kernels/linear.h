/* The code that dense layers and all kinds of convolutions share. */
#pragma once

#include "windows.h"

/* A dense layer is a convolution on images of one pixel. Output channel `c` is

     clamp(round((sum(code * weight) + biases[c]) * multipliers[c] / 2^shifts[c]) + zero point).

   The biases compensate for the zero point of the input. A partial sum may wrap around in 32 bits,
   but the final sum is right. Each array is padded, since a tuned loop may read past its end. */
typedef struct {
  Window window;
  const void* weights; /* [outputs, rows, columns, inputs], or depthwise [rows, columns, outputs] */
  int32_t weight_bits;
  const int32_t* biases;
  const int32_t* multipliers;
  const int8_t* shifts; /* Null if all shifts are 32. Only 16-bit layers have larger shifts. */
  int32_t low;          /* The lowest and the highest output code. */
  int32_t high;
  int32_t groups;
  int32_t is_pointwise; /* Whether each result reads exactly the channels of its own pixel. */
  /* These two fields determine how much scratch memory the layer takes. */
  int32_t pixels_at_once;
  int32_t channels_at_once;
} Linear;

/* The most output channels whose sums are on the stack at a time. */
#define BLOCK 32

/* Returns `count` weights with a byte each: in place, or else unpacked into `spare`. */
static inline const int8_t* WeightBytes(const Linear* layer, int32_t first, int32_t count,
                                        int8_t* spare) {
  if (!IsPacked(layer->weight_bits)) return (const int8_t*)layer->weights + first;
  Unpack(spare, (const uint8_t*)layer->weights, first, layer->weight_bits, count);
  return spare;
}

/* Returns the weights of `count` channels as [taps, count], with a byte each. */
static const int8_t* DepthwiseWeights(const Linear* layer, int32_t taps, int32_t channel,
                                      int32_t count, int8_t* spare) {
  const int32_t channels = layer->window.output_channels;
  const Layout layout = {NULL, 0, (int16_t)layer->weight_bits, 0};
  if (count == channels) return WeightBytes(layer, 0, taps * count, spare);
  for (int32_t tap = 0; tap < taps; ++tap) {
    ReadCodes(spare + tap * count, layer->weights, &layout, tap * channels + channel, count);
  }
  return spare;
}

#ifdef USES_DSP
static inline int32_t LoadWord(const int8_t* bytes) {
  int32_t word;
  __builtin_memcpy(&word, bytes, 4);
  return word;
}
#endif

#ifdef USES_DSP
/* As __sxtb16 widens bytes 0 and 2 to 16 bits, this widens bytes 1 and 3. */
static inline int32_t OddBytes(int32_t word) {
  __asm__("sxtb16 %0, %1, ror #8" : "=r"(word) : "r"(word));
  return word;
}
#endif

#ifdef USES_DSP
/* Returns the code for a sum, saturated to 8 bits. */
static inline uint32_t ByteFor(int32_t sum, int32_t multiplier, int32_t zero_point) {
  __asm__("smmlar %0, %1, %2, %3" : "=r"(sum) : "r"(sum), "r"(multiplier), "r"(zero_point));
  return (uint32_t)__ssat(sum, 8);
}
#endif

/* Turns the sums of up to four pixels into codes of up to 8 bits, for `count` channels from
   `channel` on. `sums` is [4, BLOCK]. The tuned loops round `count` up to a multiple of four. */
static void RescaleSums(const Linear* layer, int32_t* sums, int32_t pixels, int32_t channel,
                        int32_t count, int8_t* codes, int32_t stride) {
  const int32_t* const multipliers = layer->multipliers + channel;
  const int32_t zero_point = layer->window.output.zero_point;
  int32_t* const end = sums + pixels * BLOCK;
#if defined(USES_HELIUM)
  const int32x4_t low = vdupq_n_s32(layer->low), high = vdupq_n_s32(layer->high);
  const int8_t* const shifts = layer->shifts;
  for (int32_t c = 0; c < count; c += 4) {
    const int32x4_t factors = vld1q_s32(multipliers + c);
    int32x4_t lifts = vdupq_n_s32(0);
    int8_t* to = codes + c;
    if (shifts) lifts = vsubq_s32(vdupq_n_s32(32), vldrbq_s32(shifts + channel + c));
    for (const int32_t* from = sums + c; from < end; from += BLOCK, to += stride) {
      const int32x4_t y = vrmulhq_s32(vqshlq_s32(vld1q_s32(from), lifts), factors);
      vstrbq_s32(to, vminq_s32(vmaxq_s32(vaddq_n_s32(y, zero_point), low), high));
    }
  }
#else
  const int32_t low = layer->low, high = layer->high;
  for (int32_t c = 0; layer->shifts && c < count; ++c) {
    const int32_t shift = layer->shifts[channel + c];
    for (int32_t* sum = sums + c; shift < 32 && sum < end; sum += BLOCK) *sum = Lifted(*sum, shift);
  }
  for (; sums < end; sums += BLOCK, codes += stride) {
#if defined(USES_DSP)
    const int32_t lows = (int32_t)((uint8_t)low * 0x01010101u),
                  highs = (int32_t)((uint8_t)high * 0x01010101u);
    for (int32_t c = 0; c < count; c += 4) {
      uint32_t word = ByteFor(sums[c], multipliers[c], zero_point);
      word = (word & 0xFFFF00FF) |
             (ByteFor(sums[c + 1], multipliers[c + 1], zero_point) << 8 & 0xFF00);
      word = (word & 0xFF00FFFF) |
             (ByteFor(sums[c + 2], multipliers[c + 2], zero_point) << 16 & 0xFF0000);
      word = (word & 0x00FFFFFF) | ByteFor(sums[c + 3], multipliers[c + 3], zero_point) << 24;
      /* Clamps four bytes: each ssub8 sets one flag per byte, and sel chooses by those flags. */
      __asm__("ssub8 ip, %0, %1; sel %0, %0, %1; ssub8 ip, %2, %0; sel %0, %0, %2"
              : "+&r"(word)
              : "r"(lows), "r"(highs)
              : "ip", "cc");
      __builtin_memcpy(codes + c, &word, 4);
    }
#else
    for (int32_t c = 0; c < count; ++c) {
      codes[c] = (int8_t)Clamp(HighHalf(sums[c], multipliers[c]) + zero_point, low, high);
    }
#endif
  }
#endif
}

/* Rescales the sums, and writes their codes to `y`. The pixels must lie in one piece of `y`. */
static void WriteResults(const Linear* layer, int32_t* sums, void* y, int32_t pixel, int32_t pixels,
                         int32_t channel, int32_t count) {
  const int32_t depth = layer->window.output_channels;
  const Cursor to = CursorAt(y, &layer->window.output, pixel * depth + channel);
  int8_t codes[4 * BLOCK];
  if (!IsPacked(to.bits) && count % 4 == 0) {
    RescaleSums(layer, sums, pixels, channel, count, (int8_t*)to.bytes + to.index, depth);
    return;
  }
  RescaleSums(layer, sums, pixels, channel, count, codes, BLOCK);
  for (int32_t n = 0; n < pixels; ++n) {
    if (IsPacked(to.bits)) {
      Pack(to.bytes, to.index + n * depth, to.bits, codes + n * BLOCK, count);
    } else {
      CopyBytes((int8_t*)to.bytes + to.index + n * depth, (uint8_t*)codes + n * BLOCK, count);
    }
  }
}

/* Returns the 16-bit code for a sum. Such codes have no zero point. */
static inline int32_t RescaleWideSum(const Linear* layer, int64_t sum, int32_t channel) {
  const int64_t product = (sum + layer->biases[channel]) * layer->multipliers[channel];
  return RoundAndClamp(product, layer->shifts ? layer->shifts[channel] : 32, layer->low,
                       layer->high);
}
