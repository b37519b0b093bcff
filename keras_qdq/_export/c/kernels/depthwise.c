/* Depthwise convolutions with activations of up to 8 bits, and one filter for each channel. */
#include "linear.h"

/* How to step through the taps of one pixel in a patch. All distances are in bytes. */
typedef struct {
  int32_t rows;
  int32_t columns;
  int32_t depth; /* From one tap to the next, in the codes and in the weights. */
  int32_t row_step;
} Taps;

/* Sums `code * weight` over the taps, for `count` channels. The tuned loops take several channels
   at once, so they may run past `count`. */
static inline void SumTaps(const Taps* taps, int32_t columns, const int8_t* codes,
                           const int8_t* weights, const int32_t* biases, int32_t count,
                           int32_t* sums) {
  const int32_t depth = taps->depth, row_step = taps->row_step;
  const int32_t rows = taps->rows;
#if defined(USES_HELIUM)
  for (; count > 0; count -= 8, codes += 8, weights += 8, biases += 8, sums += 8) {
    const uint32x4_t places = vidupq_n_u32(0, 2);
    int32x4_t even = vldrwq_gather_shifted_offset_s32(biases, places);
    int32x4_t odd = vldrwq_gather_shifted_offset_s32(biases + 1, places);
    const int8_t *row = codes, *weight = weights;
    for (int32_t i = rows; i > 0; --i, row += row_step) {
#pragma GCC unroll 3
      for (int32_t j = 0; j < columns; ++j, weight += depth) {
        const int16x8_t x = vldrbq_s16(row + j * depth), w = vldrbq_s16(weight);
        even = vaddq_s32(even, vmullbq_int_s16(x, w));
        odd = vaddq_s32(odd, vmulltq_int_s16(x, w));
      }
    }
    vstrwq_scatter_shifted_offset_s32(sums, places, even);
    vstrwq_scatter_shifted_offset_s32(sums + 1, places, odd);
  }
#elif defined(USES_DSP)
  for (; count > 0; count -= 4, codes += 4, weights += 4, biases += 4, sums += 4) {
    int32_t a = biases[0], b = biases[1], c = biases[2], d = biases[3];
    const int8_t *row = codes, *weight = weights;
    for (int32_t i = rows; i > 0; --i, row += row_step) {
#pragma GCC unroll 3
      for (int32_t j = 0; j < columns; ++j, weight += depth) {
        const int32_t x = LoadWord(row + j * depth), w = LoadWord(weight);
        a = __smlabb(__sxtb16(x), __sxtb16(w), a);
        c = __smlatt(__sxtb16(x), __sxtb16(w), c);
        b = __smlabb(OddBytes(x), OddBytes(w), b);
        d = __smlatt(OddBytes(x), OddBytes(w), d);
      }
    }
    sums[0] = a, sums[1] = b, sums[2] = c, sums[3] = d;
  }
#else
  for (int32_t c = 0; c < count; ++c) {
    uint32_t sum = (uint32_t)biases[c];
    for (int32_t i = 0; i < rows; ++i) {
      for (int32_t j = 0; j < columns; ++j) {
        const int32_t code = codes[c + i * row_step + j * depth];
        sum += (uint32_t)(code * weights[c + (i * columns + j) * depth]);
      }
    }
    sums[c] = (int32_t)sum;
  }
#endif
}

/* Passes the usual width of 3 as a constant, so that the compiler unrolls the loop. */
static void MultiplyChannels(const Taps* taps, const int8_t* codes, const int8_t* weights,
                             const int32_t* biases, int32_t count, int32_t* sums) {
  if (taps->columns == 3) {
    SumTaps(taps, 3, codes, weights, biases, count, sums);
  } else {
    SumTaps(taps, taps->columns, codes, weights, biases, count, sums);
  }
}

/* Computes a run of neighbouring pixels in one row. They share a patch, so each code is copied or
   unpacked less often. */
static void DepthwiseRun(const Linear* layer, void* y, const void* x, int8_t* patch,
                         const int8_t* weights, int32_t pixel, int32_t pixels, int32_t channel,
                         int32_t count) {
  const Axis *rows = &layer->window.rows, *columns = &layer->window.columns;
  const int32_t width = (pixels - 1) * columns->stride + columns->taps;
  const Taps taps = {rows->taps, columns->taps, count, width * count};
  int32_t sums[4 * BLOCK];
  GatherPatch(patch, &layer->window, x, pixel, width, columns->dilation, channel, count);
  for (int32_t c = 0; c < count; c += BLOCK) {
    const int32_t channels = Min(BLOCK, count - c);
    for (int32_t n = 0; n < pixels; ++n) {
      MultiplyChannels(&taps, patch + n * columns->stride * count + c, weights + c,
                       layer->biases + channel + c, channels, sums + (n & 3) * BLOCK);
      if ((n & 3) == 3 || n == pixels - 1) {
        WriteResults(layer, sums, y, pixel + (n & ~3), (n & 3) + 1, channel + c, channels);
      }
    }
  }
}

/* The scratch memory holds any weights that can't be read in place, followed by one patch. */
static void Depthwise(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                      int32_t end) {
  const Window* window = &layer->window;
  const int32_t taps = window->rows.taps * window->columns.taps, channels = window->output_channels;
  const int32_t end_pixel = Min(end / channels, window->pixels), at_once = layer->pixels_at_once;
  const int32_t row_length = window->columns.results;
  for (int32_t channel = 0; first < end && channel < channels; channel += layer->channels_at_once) {
    const int32_t count = Min(layer->channels_at_once, channels - channel);
    const int8_t* weights = DepthwiseWeights(layer, taps, channel, count, (int8_t*)scratch);
    int8_t* patch = (int8_t*)scratch + (weights == scratch ? taps * count : 0);
    for (int32_t pixel = first / channels, pixels; pixel < end_pixel; pixel += pixels) {
      /* A run stops at the end of its row, and wherever a piece of `y` may end. */
      pixels =
          Min(Min(at_once - pixel % at_once, row_length - pixel % row_length), end_pixel - pixel);
      DepthwiseRun(layer, y, x, patch, weights, pixel, pixels, channel, count);
    }
  }
}
