/* Convolutions and dense layers with 16-bit activations, whose sums take 64 bits. */
#include "linear.h"

/* `codes` holds `length` values of 16 bits, and is aligned to 16 bytes. */
static int64_t WideDotProduct(const int8_t* codes, const int8_t* weights, int32_t length) {
  int64_t sum = 0;
  int32_t k = 0;
#if defined(USES_HELIUM)
  for (; k + 8 <= length; k += 8) {
    const int16x8_t x = vreinterpretq_s16_s8(vld1q_s8(codes + 2 * k));
    sum = vmlaldavaq_s16(sum, x, vldrbq_s16(weights + k));
  }
#elif defined(USES_DSP)
  for (; k + 4 <= length; k += 4) {
    const int32_t word = LoadWord(weights + k), even = __sxtb16(word), odd = OddBytes(word);
    int32_t first, second; /* The weights 0 and 1, and the weights 2 and 3. */
    __asm__("pkhbt %0, %1, %2, lsl #16" : "=r"(first) : "r"(even), "r"(odd));
    __asm__("pkhtb %0, %1, %2, asr #16" : "=r"(second) : "r"(odd), "r"(even));
    sum = __smlald(LoadWord(codes + 2 * k), first, sum);
    sum = __smlald(LoadWord(codes + 2 * k + 4), second, sum);
  }
#endif
  for (; k < length; ++k) sum += Load((const uint8_t*)codes, k, 16) * weights[k];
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
      GatherPatch(patch, window, x, pixel, group * depth, depth);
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
  const uint8_t* weights = (const uint8_t*)layer->weights;
  for (int32_t pixel = first / channels; pixel < Min(end / channels, window->pixels); ++pixel) {
    const Cursor to = CursorAt(y, &window->output, pixel * channels);
    for (int32_t channel = 0; channel < channels; channel += layer->channels_at_once) {
      const int32_t count = Min(layer->channels_at_once, channels - channel);
      GatherPatch((int8_t*)scratch, window, x, pixel, channel, count);
      for (int32_t c = channel; c < channel + count; ++c) {
        int64_t sum = 0;
        for (int32_t tap = 0; tap < taps; ++tap) {
          const int32_t code = Load((const uint8_t*)scratch, tap * count + c - channel, 16);
          sum += code * Load(weights, tap * channels + c, layer->weight_bits);
        }
        Store(to.bytes, to.index + c, 16, RescaleWideSum(layer, sum, c));
      }
    }
  }
}
