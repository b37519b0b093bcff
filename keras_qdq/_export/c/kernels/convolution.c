/* Convolutions and dense layers with activations of up to 8 bits.

   The patches of a few pixels are copied into a tile. Each filter is then read once for four of
   those pixels, and is unpacked once for all of them. */
#include "linear.h"

/* A tile has room for this many codes for each pixel. Those behind the patch are 0, so the inner
   loops need no tails. They read up to 15 bytes behind the last weight, which has that room. */
static inline int32_t PaddedLength(int32_t length) {
#if defined(USES_DSP)
  return (length + 7) & ~7;
#else
  return (length + 15) & ~15;
#endif
}

/* Puts the patch of `pixel` into the tile, at place `n` of `count`. */
static inline void FillTile(int8_t* tile, int32_t n, int32_t count, const Linear* layer,
                            const void* x, int32_t pixel, int32_t group, int32_t length) {
  const int32_t padded = PaddedLength(length), depth = layer->window.input_channels / layer->groups;
#if defined(USES_DSP)
  /* The codes get 16 bits, in the order 0, 2, 1, 3. Four pixels take turns, with four codes each.
   */
  const int32_t stride = count > 1 ? 32 : 8;
  int8_t* patch = tile + 2 * padded * layer->pixels_at_once;
  int8_t* to = tile + 2 * padded * (n & ~3) + 8 * (n & 3);
#else
  int8_t* patch = tile + padded * n;
  (void)count;
#endif
  GatherPatch(patch, &layer->window, x, pixel, group * depth, depth);
  if (padded > length) FillBytes(patch + length, 0, padded - length);
#if defined(USES_DSP)
  for (const int8_t* end = patch + padded; patch < end; patch += 4, to += stride) {
    const int32_t word = LoadWord(patch), pairs[2] = {__sxtb16(word), OddBytes(word)};
    __builtin_memcpy(__builtin_assume_aligned(to, 8), pairs, 8);
  }
#endif
}

#ifdef USES_DSP
/* Adds the products of four codes in a tile with four weights. */
static inline int32_t AddFourProducts(int32_t sum, const int8_t* codes, int32_t even, int32_t odd) {
  int32_t pairs[2];
  __builtin_memcpy(pairs, __builtin_assume_aligned(codes, 8), 8);
  return __smlad(pairs[1], odd, __smlad(pairs[0], even, sum));
}
#endif

/* Multiplies four patches of a tile with `count` filters. `sums` is [4, BLOCK]. */
static void MultiplyFourPatches(const int8_t* tile, const int8_t* filters, int32_t length,
                                int32_t count, uint32_t* sums) {
  const int32_t padded = PaddedLength(length);
  for (; count > 0; --count, filters += length, ++sums) {
#if defined(USES_HELIUM)
    int32_t a = 0, b = 0, c = 0, d = 0;
    for (int32_t k = 0; k < padded; k += 16) {
      const int8x16_t weights = vld1q_s8(filters + k);
      a = vmladavaq_s8(a, weights, vld1q_s8(tile + k));
      b = vmladavaq_s8(b, weights, vld1q_s8(tile + k + padded));
      c = vmladavaq_s8(c, weights, vld1q_s8(tile + k + 2 * padded));
      d = vmladavaq_s8(d, weights, vld1q_s8(tile + k + 3 * padded));
    }
#elif defined(USES_DSP)
    int32_t a = 0, b = 0, c = 0, d = 0;
    const int8_t *codes = tile, *weights = filters, *end = filters + padded;
    do {
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half, weights += 4, codes += 32) {
        const int32_t word = LoadWord(weights), even = __sxtb16(word), odd = OddBytes(word);
        a = AddFourProducts(a, codes, even, odd);
        b = AddFourProducts(b, codes + 8, even, odd);
        c = AddFourProducts(c, codes + 16, even, odd);
        d = AddFourProducts(d, codes + 24, even, odd);
      }
    } while (weights != end);
#else
    uint32_t a = 0, b = 0, c = 0, d = 0;
    for (int32_t k = 0; k < length; ++k) {
      const int32_t weight = filters[k];
      a += (uint32_t)(weight * tile[k]);
      b += (uint32_t)(weight * tile[k + padded]);
      c += (uint32_t)(weight * tile[k + 2 * padded]);
      d += (uint32_t)(weight * tile[k + 3 * padded]);
    }
#endif
    sums[0] = (uint32_t)a;
    sums[BLOCK] = (uint32_t)b;
    sums[2 * BLOCK] = (uint32_t)c;
    sums[3 * BLOCK] = (uint32_t)d;
  }
}

/* Multiplies the only patch of a tile with `count` filters. */
static void MultiplyOnePatch(const int8_t* tile, const int8_t* filters, int32_t length,
                             int32_t count, uint32_t* sums) {
  for (; count > 0; --count, filters += length, ++sums) {
#if defined(USES_HELIUM)
    int32_t sum = 0;
    for (int32_t k = 0; k < length; k += 16) {
      sum = vmladavaq_s8(sum, vld1q_s8(filters + k), vld1q_s8(tile + k));
    }
#elif defined(USES_DSP)
    int32_t sum = 0;
    const int8_t *codes = tile, *weights = filters, *end = filters + PaddedLength(length);
    do {
      const int32_t first = LoadWord(weights), second = LoadWord(weights + 4);
      sum = AddFourProducts(sum, codes, __sxtb16(first), OddBytes(first));
      sum = AddFourProducts(sum, codes + 8, __sxtb16(second), OddBytes(second));
      weights += 8, codes += 16;
    } while (weights != end);
#else
    uint32_t sum = 0;
    for (int32_t k = 0; k < length; ++k) sum += (uint32_t)(filters[k] * tile[k]);
#endif
    *sums = (uint32_t)sum;
  }
}

/* Computes the output channels of one group, for the `count` pixels in the tile. */
static void ConvolveTile(const Linear* layer, int8_t* scratch, void* y, int32_t pixel,
                         int32_t count, int32_t group, int32_t length) {
#if defined(USES_DSP)
  const int32_t patch_bytes = 2 * PaddedLength(length);
#else
  const int32_t patch_bytes = PaddedLength(length);
#endif
  int8_t* const spare = scratch + patch_bytes * layer->pixels_at_once;
  const int32_t outputs = layer->window.output_channels / layer->groups,
                end = (group + 1) * outputs;
  uint32_t sums[4 * BLOCK];
  for (int32_t channel = end - outputs; channel < end; channel += layer->channels_at_once) {
    const int32_t channels = Min(layer->channels_at_once, end - channel);
    const int8_t* filters = WeightBytes(layer, channel * length, channels * length, spare);
    for (int32_t n = 0; n < count; ++n) {
      if (count == 1) {
        MultiplyOnePatch(scratch, filters, length, channels, sums);
      } else if (n % 4 == 0) {
        MultiplyFourPatches(scratch + n * patch_bytes, filters, length, channels, sums);
      }
      WriteResults(layer, sums + n % 4 * BLOCK, y, pixel + n, channel, channels);
    }
  }
}

/* As all kernels do, it computes the values of `y` from `first` up to `end`, or up to its last. */
static void Convolve(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                     int32_t end) {
  const Window* window = &layer->window;
  const int32_t taps = window->rows.taps * window->columns.taps;
  const int32_t length = taps * (window->input_channels / layer->groups);
  const int32_t end_pixel = Min(end / window->output_channels, window->pixels);
  for (int32_t pixel = first / window->output_channels; pixel < end_pixel;) {
    const int32_t count = Min(layer->pixels_at_once, end_pixel - pixel);
    for (int32_t group = 0; group < layer->groups; ++group) {
      /* The last pixel is repeated to fill a set of four. */
      for (int32_t n = 0; n < count || (count > 1 && n % 4); ++n) {
        FillTile((int8_t*)scratch, n, count, layer, x, pixel + Min(n, count - 1), group, length);
      }
      ConvolveTile(layer, (int8_t*)scratch, y, pixel, count, group, length);
    }
    pixel += count;
  }
}
