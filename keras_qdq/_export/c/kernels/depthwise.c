/* Depthwise convolutions with activations of up to 8 bits, and one filter for each channel. */
#include "linear.h"

/* Sums `codes[tap, c] * weights[tap, c]` over the taps. `stride` values lie between two taps.
   It works on several channels at once, so it may read up to 7 bytes behind the last one. */
static void MultiplyChannels(const int8_t* codes, const int8_t* weights, int32_t taps,
                             int32_t stride, int32_t count, uint32_t* sums) {
  const int32_t end = taps * stride;
#if defined(USES_HELIUM)
  for (; count > 0; count -= 8, codes += 8, weights += 8, sums += 8) {
    int32x4_t even = vdupq_n_s32(0), odd = even;
    const uint32x4_t places = vidupq_n_u32(0, 2);
    for (int32_t k = 0; k != end; k += stride) {
      const int16x8_t x = vldrbq_s16(codes + k), w = vldrbq_s16(weights + k);
      even = vaddq_s32(even, vmullbq_int_s16(x, w));
      odd = vaddq_s32(odd, vmulltq_int_s16(x, w));
    }
    vstrwq_scatter_shifted_offset_u32(sums, places, vreinterpretq_u32_s32(even));
    vstrwq_scatter_shifted_offset_u32(sums + 1, places, vreinterpretq_u32_s32(odd));
  }
#elif defined(USES_DSP)
  for (; count > 0; count -= 4, codes += 4, weights += 4, sums += 4) {
    int32_t a = 0, b = 0, c = 0, d = 0;
    for (int32_t k = 0; k != end; k += stride) {
      const int32_t x = LoadWord(codes + k), w = LoadWord(weights + k);
      a = __smlabb(__sxtb16(x), __sxtb16(w), a);
      c = __smlatt(__sxtb16(x), __sxtb16(w), c);
      b = __smlabb(OddBytes(x), OddBytes(w), b);
      d = __smlatt(OddBytes(x), OddBytes(w), d);
    }
    sums[0] = (uint32_t)a, sums[1] = (uint32_t)b, sums[2] = (uint32_t)c, sums[3] = (uint32_t)d;
  }
#else
  for (int32_t c = 0; c < count; ++c) {
    uint32_t sum = 0;
    for (int32_t k = c; k < end; k += stride) sum += (uint32_t)(codes[k] * weights[k]);
    sums[c] = sum;
  }
#endif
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

static void Depthwise(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                      int32_t end) {
  const Window* window = &layer->window;
  const int32_t taps = window->rows.taps * window->columns.taps, channels = window->output_channels;
  const int32_t end_pixel = Min(end / channels, window->pixels);
  int8_t *const patch = (int8_t*)scratch, *const spare = patch + taps * layer->channels_at_once;
  uint32_t sums[BLOCK];
  for (int32_t channel = 0; first < end && channel < channels; channel += layer->channels_at_once) {
    const int32_t count = Min(layer->channels_at_once, channels - channel);
    const int8_t* weights = DepthwiseWeights(layer, taps, channel, count, spare);
    for (int32_t pixel = first / channels; pixel < end_pixel; ++pixel) {
      GatherPatch(patch, window, x, pixel, channel, count);
      for (int32_t c = 0; c < count; c += BLOCK) {
        MultiplyChannels(patch + c, weights + c, taps, count, Min(BLOCK, count - c), sums);
        WriteResults(layer, sums, y, pixel, channel + c, Min(BLOCK, count - c));
      }
    }
  }
}
