/* Convolutions and dense layers with 16-bit activations, whose sums take 64 bits. */
#include "linear.h"

/* With the DSP extension, reorders each group of four 16-bit codes to 0, 2, 1, 3. */
static inline void PrepareWidePatch(int8_t* codes, int32_t length) {
#if defined(USES_DSP)
  for (const int8_t* const end = codes + 2 * (length & ~3); codes != end; codes += 8) {
    int8_t second[2];
    __builtin_memcpy(second, codes + 2, 2);
    __builtin_memcpy(codes + 2, codes + 4, 2);
    __builtin_memcpy(codes + 4, second, 2);
  }
#else
  (void)codes, (void)length;
#endif
}

static inline int64_t WideDotProduct(const int8_t* codes, const int8_t* weights, int32_t length) {
  const int8_t* const end = weights + length;
  int64_t sum = 0;
#if defined(USES_HELIUM)
  for (int32_t n = length >> 3; n > 0; --n, weights += 8, codes += 16) {
    sum = vmlaldavaq_s16(sum, vreinterpretq_s16_s8(vld1q_s8(codes)), vldrbq_s16(weights));
  }
#elif defined(USES_DSP)
  for (const int8_t* const last = end - (length & 3); weights != last; weights += 4, codes += 8) {
    const int32_t word = LoadWord(weights);
    sum = __smlald(LoadWord(codes + 4), OddBytes(word),
                   __smlald(LoadWord(codes), __sxtb16(word), sum));
  }
#endif
  for (; weights != end; ++weights, codes += 2)
    sum += (int64_t)Load((const uint8_t*)codes, 0, 16) * *weights;
  return sum;
}

static void ConvolveWide(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                         int32_t end) {
  const Window* window = &layer->window;
  const int32_t channels = window->output_channels, depth = window->input_channels / layer->groups;
  const int32_t length = window->rows.taps * window->columns.taps * depth;
  int8_t *const patch = (int8_t*)scratch, *const spare = patch + 2 * length;
  for (int32_t pixel = first / channels; pixel < Min(end / channels, window->pixels); ++pixel) {
    const Cursor to = CursorAt(y, &window->output, pixel * channels);
    for (int32_t group = 0, c = 0; group < layer->groups; ++group) {
      GatherPatch(patch, window, x, pixel, window->columns.taps, window->columns.dilation,
                  group * depth, depth);
      PrepareWidePatch(patch, length);
      for (const int32_t group_end = c + channels / layer->groups; c < group_end; ++c) {
        const int8_t* filter = WeightBytes(layer, c * length, length, spare);
        const int64_t sum = WideDotProduct(patch, filter, length);
        Store(to.bytes, to.index + c, 16, RescaleWideSum(layer, sum, c));
      }
    }
  }
}

static void DepthwiseWide(const Linear* layer, void* y, const void* x, void* scratch, int32_t first,
                          int32_t end) {
  const Window* window = &layer->window;
  const int32_t taps = window->rows.taps * window->columns.taps, channels = window->output_channels;
  for (int32_t channel = 0; first < end && channel < channels; channel += layer->channels_at_once) {
    const int32_t count = Min(layer->channels_at_once, channels - channel);
    int8_t* const patch = (int8_t*)scratch;
    const int8_t* weights = DepthwiseWeights(layer, taps, channel, count, patch + 2 * taps * count);
    for (int32_t pixel = first / channels; pixel < Min(end / channels, window->pixels); ++pixel) {
      const Cursor to = CursorAt(y, &window->output, pixel * channels + channel);
      GatherPatch(patch, window, x, pixel, window->columns.taps, window->columns.dilation, channel,
                  count);
      for (int32_t c = 0; c < count; ++c) {
        int64_t sum = 0;
        for (int32_t k = c; k < taps * count; k += count)
          sum += (int64_t)Load((const uint8_t*)patch, k, 16) * weights[k];
        Store(to.bytes, to.index + c, 16, RescaleWideSum(layer, sum, channel + c));
      }
    }
  }
}
