/* What dense layers and all kinds of convolutions share. */
#pragma once

#include "windows.h"

/* A dense layer is a convolution on images of one pixel. Output channel `c` is

     clamp(round((sum(code * weight) + biases[c]) * multipliers[c] / 2^shifts[c]) + zero point).

   The biases make up for the zero point of the input. */
typedef struct {
  Window window;
  const void* weights; /* [outputs, rows, columns, inputs], or depthwise [rows, columns, outputs] */
  int32_t weight_bits;
  const int32_t* biases;
  const int32_t* multipliers;
  const int8_t* shifts; /* Null if all are 32. Only 16-bit layers have any above that. */
  int32_t low;          /* The lowest code of a result, and the highest. */
  int32_t high;
  int32_t groups;
  /* These two set how much scratch memory the layer takes. */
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

/* Turns the sums of one pixel, for `count` channels from `channel`, into codes of up to 8 bits.
   Sums wrap around in 32 bits. With its bias, each has the right value. */
static void RescaleSums(const Linear* layer, const uint32_t* sums, int32_t channel, int32_t count,
                        int8_t* codes) {
  const int32_t *biases = layer->biases + channel, *multipliers = layer->multipliers + channel;
  const int8_t* shifts = layer->shifts ? layer->shifts + channel : NULL;
  const int32_t zero_point = layer->window.output.zero_point, low = layer->low, high = layer->high;
#if defined(USES_HELIUM)
  for (int32_t c = 0; c < count; c += 4) {
    const mve_pred16_t lanes = vctp32q((uint32_t)(count - c));
    int32x4_t y =
        vaddq_s32(vreinterpretq_s32_u32(vld1q_u32(sums + c)), vldrwq_z_s32(biases + c, lanes));
    if (shifts) y = vqshlq_s32(y, vsubq_s32(vdupq_n_s32(32), vldrbq_z_s32(shifts + c, lanes)));
    y = vaddq_n_s32(vrmulhq_s32(y, vldrwq_z_s32(multipliers + c, lanes)), zero_point);
    vstrbq_p_s32(codes + c, vminq_s32(vmaxq_s32(y, vdupq_n_s32(low)), vdupq_n_s32(high)), lanes);
  }
#else
  if (shifts) {
    for (int32_t c = 0; c < count; ++c) {
      const int64_t product = (int64_t)(int32_t)(sums[c] + (uint32_t)biases[c]) * multipliers[c];
      const int32_t y = RoundAndClamp(product, shifts[c], low - zero_point, high - zero_point);
      codes[c] = (int8_t)(y + zero_point);
    }
    return;
  }
  for (int32_t c = 0; c < count; ++c) {
    const int64_t product = (int64_t)(int32_t)(sums[c] + (uint32_t)biases[c]) * multipliers[c];
    codes[c] = (int8_t)Clamp((int32_t)((product + 0x80000000) >> 32) + zero_point, low, high);
  }
#endif
}

static void WriteResults(const Linear* layer, const uint32_t* sums, void* y, int32_t pixel,
                         int32_t channel, int32_t count) {
  const Window* window = &layer->window;
  const Cursor to = CursorAt(y, &window->output, pixel * window->output_channels + channel);
  int8_t codes[BLOCK];
  RescaleSums(layer, sums, channel, count,
              IsPacked(to.bits) ? codes : (int8_t*)to.bytes + to.index);
  if (IsPacked(to.bits)) Pack(to.bytes, to.index, to.bits, codes, count);
}

/* Returns the 16-bit code for a sum. Such codes have no zero point. */
static inline int32_t RescaleWideSum(const Linear* layer, int64_t sum, int32_t channel) {
  const int64_t product = (sum + layer->biases[channel]) * layer->multipliers[channel];
  return RoundAndClamp(product, layer->shifts ? layer->shifts[channel] : 32, layer->low,
                       layer->high);
}
