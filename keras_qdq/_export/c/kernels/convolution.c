/* Convolutions and dense layers with activations of up to 8 bits.

   The patches of a few pixels are copied into a tile. Each filter is then read once for four of
   those pixels, and is unpacked once for all of them. */
#include "linear.h"

/* Returns how many codes a tile holds per pixel. The codes after the patch are 0, so the inner
   loops need no remainder loop. They read up to 15 bytes past the weights, which are padded. */
static inline int32_t PaddedLength(int32_t length) {
#if defined(USES_DSP)
  return (length + 7) & ~7;
#else
  return (length + 15) & ~15;
#endif
}

/* Returns the bytes per pixel of a tile. With the DSP extension, its codes have 16 bits. */
static inline int32_t TileBytes(int32_t length) {
#if defined(USES_DSP)
  return 2 * PaddedLength(length);
#else
  return PaddedLength(length);
#endif
}

/* Copies a patch to position `n` in a tile of `count` patches. For the tuned loops, the patches of
   four pixels are interleaved, so that one pointer serves them all. */
static inline void PutIntoTile(int8_t* tile, int32_t n, int32_t count, const int8_t* patch,
                               int32_t length) {
  const int8_t* const end = patch + PaddedLength(length);
  tile += TileBytes(length) * (n & ~3);
#if defined(USES_HELIUM)
  for (tile += 16 * (n & 3); patch != end; patch += 16, tile += count > 1 ? 64 : 16) {
    vst1q_s8(tile, vld1q_s8(patch));
  }
#elif defined(USES_DSP)
  for (tile += 8 * (n & 3); patch != end; patch += 4, tile += count > 1 ? 32 : 8) {
    const int32_t word = LoadWord(patch), pairs[2] = {__sxtb16(word), OddBytes(word)};
    __builtin_memcpy(__builtin_assume_aligned(tile, 8), pairs, 8);
  }
#else
  (void)count;
  CopyBytes(tile + TileBytes(length) * (n & 3), (const uint8_t*)patch, (int32_t)(end - patch));
#endif
}

/* Fills a tile with the patches of `count` pixels. The last is repeated to make a set of four. */
static void FillTile(const Linear* layer, int8_t* tile, const void* x, int32_t pixel, int32_t count,
                     int32_t group, int32_t length) {
  const Window* window = &layer->window;
  const int32_t depth = window->input_channels / layer->groups, padded = PaddedLength(length);
  int8_t* const spare = tile + TileBytes(length) * layer->pixels_at_once;
  if (padded > length) FillBytes(spare + length, 0, padded - length);
  for (int32_t n = 0; n < count || (count > 1 && n & 3); ++n) {
    const int32_t own = pixel + Min(n, count - 1);
    const int8_t* patch = spare;
    if (!layer->is_pointwise) {
      GatherPatch(spare, window, x, own, window->columns.taps, window->columns.dilation,
                  group * depth, depth);
    } else if (IsPacked(window->input.bits) || padded > length) {
      ReadCodes(spare, x, &window->input, own * depth, depth);
    } else {
      const Cursor from = CursorAt(x, &window->input, own * depth);
      patch = (const int8_t*)from.bytes + from.index;
    }
    PutIntoTile(tile, n, count, patch, length);
  }
}

#ifdef USES_DSP
/* Adds the products of the next four codes in a tile with four weights. It uses assembly because
   GCC does not choose the instruction that loads two words and advances the pointer. */
static inline int32_t AddFourProducts(int32_t sum, const int8_t** codes, int32_t even,
                                      int32_t odd) {
  int32_t first, second;
  __asm__("ldrd %0, %1, [%2], #8"
          : "=&r"(first), "=&r"(second), "+r"(*codes)
          : "m"(*(const int8_t (*)[8]) * codes));
  return __smlad(second, odd, __smlad(first, even, sum));
}
#endif

/* Multiplies four patches of a tile with `count` filters. `sums` is [4, BLOCK]. */
static void MultiplyFourPatches(const int8_t* tile, const int8_t* filters, const int32_t* biases,
                                int32_t length, int32_t count, int32_t* sums) {
  const int32_t padded = PaddedLength(length);
  for (const int32_t* const last = sums + count; sums != last; filters += length, ++sums) {
#if defined(USES_HELIUM) || defined(USES_DSP)
    int32_t a = *biases++, b = a, c = a, d = a;
    const int8_t *codes = tile, *weights = filters, *end = filters + padded;
    do {
#if defined(USES_HELIUM)
      const int8x16_t sixteen = vld1q_s8(weights);
      a = vmladavaq_s8(a, sixteen, vld1q_s8(codes));
      b = vmladavaq_s8(b, sixteen, vld1q_s8(codes + 16));
      c = vmladavaq_s8(c, sixteen, vld1q_s8(codes + 32));
      d = vmladavaq_s8(d, sixteen, vld1q_s8(codes + 48));
      weights += 16, codes += 64;
#else
#pragma GCC unroll 2
      for (int half = 0; half < 2; ++half, weights += 4) {
        const int32_t word = LoadWord(weights), even = __sxtb16(word), odd = OddBytes(word);
        a = AddFourProducts(a, &codes, even, odd);
        b = AddFourProducts(b, &codes, even, odd);
        c = AddFourProducts(c, &codes, even, odd);
        d = AddFourProducts(d, &codes, even, odd);
      }
#endif
    } while (weights != end);
#else
    uint32_t a = (uint32_t)*biases++, b = a, c = a, d = a;
    for (int32_t k = 0; k < length; ++k) {
      const int32_t weight = filters[k];
      a += (uint32_t)(weight * tile[k]);
      b += (uint32_t)(weight * tile[k + padded]);
      c += (uint32_t)(weight * tile[k + 2 * padded]);
      d += (uint32_t)(weight * tile[k + 3 * padded]);
    }
#endif
    sums[0] = (int32_t)a;
    sums[BLOCK] = (int32_t)b;
    sums[2 * BLOCK] = (int32_t)c;
    sums[3 * BLOCK] = (int32_t)d;
  }
}

/* Multiplies the only patch of a tile with `count` filters. */
static void MultiplyOnePatch(const int8_t* tile, const int8_t* filters, const int32_t* biases,
                             int32_t length, int32_t count, int32_t* sums) {
  for (const int32_t* const last = sums + count; sums != last; filters += length, ++sums) {
#if defined(USES_HELIUM) || defined(USES_DSP)
    int32_t sum = *biases++;
    const int8_t *codes = tile, *weights = filters, *end = filters + PaddedLength(length);
    do {
#if defined(USES_HELIUM)
      sum = vmladavaq_s8(sum, vld1q_s8(weights), vld1q_s8(codes));
      weights += 16, codes += 16;
#else
      const int32_t first = LoadWord(weights), second = LoadWord(weights + 4);
      sum = AddFourProducts(sum, &codes, __sxtb16(first), OddBytes(first));
      sum = AddFourProducts(sum, &codes, __sxtb16(second), OddBytes(second));
      weights += 8;
#endif
    } while (weights != end);
#else
    uint32_t sum = (uint32_t)*biases++;
    for (int32_t k = 0; k < length; ++k) sum += (uint32_t)(filters[k] * tile[k]);
#endif
    *sums = (int32_t)sum;
  }
}

/* Computes the output channels of one group, for the `count` pixels in the tile. */
static void ConvolveTile(const Linear* layer, int8_t* tile, void* y, int32_t pixel, int32_t count,
                         int32_t group, int32_t length) {
  int8_t* const spare = tile + TileBytes(length) * layer->pixels_at_once;
  const int32_t outputs = layer->window.output_channels / layer->groups;
  const int32_t end = (group + 1) * outputs;
  int32_t sums[4 * BLOCK];
  for (int32_t channel = end - outputs; channel < end; channel += layer->channels_at_once) {
    const int32_t channels = Min(layer->channels_at_once, end - channel);
    const int8_t* filters = WeightBytes(layer, channel * length, channels * length, spare);
    for (int32_t n = 0; n < count; n += 4) {
      (count > 1 ? MultiplyFourPatches : MultiplyOnePatch)(
          tile + n * TileBytes(length), filters, layer->biases + channel, length, channels, sums);
      WriteResults(layer, sums, y, pixel + n, Min(count - n, 4), channel, channels);
    }
  }
}

/* Like every kernel, computes the values of `y` from `first` up to `end`, or to the end of `y`. */
static void Convolve(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                     int32_t end) {
  const Window* window = &layer->window;
  const int32_t taps = window->rows.taps * window->columns.taps;
  const int32_t length = taps * (window->input_channels / layer->groups);
  const int32_t end_pixel = Min(end / window->output_channels, window->pixels);
  for (int32_t pixel = first / window->output_channels; pixel < end_pixel;) {
    const int32_t count = Min(layer->pixels_at_once, end_pixel - pixel);
    for (int32_t group = 0; group < layer->groups; ++group) {
      FillTile(layer, (int8_t*)scratch, x, pixel, count, group, length);
      ConvolveTile(layer, (int8_t*)scratch, y, pixel, count, group, length);
    }
    pixel += count;
  }
}
