/* Max pooling and average pooling. Both leave the padding out, and keep the grid of their input. */
#include "windows.h"

typedef struct {
  Window window;
  int32_t is_average;
} Pooling;

/* The most channels whose results are on the stack at a time. */
#define POOLED_AT_ONCE 32

/* Finds the sum or the largest of the codes in one window. Returns the number of its taps. */
static int32_t PoolWindow(const Pooling* layer, const void* x, int32_t pixel, int32_t channel,
                          int32_t count, int32_t* results) {
  const Window* window = &layer->window;
  const Corner corner = CornerOf(window, pixel);
  const int32_t end_row = Min(corner.row + window->rows.taps, window->rows.size);
  const int32_t end_column = Min(corner.column + window->columns.taps, window->columns.size);
  int32_t taps = 0;
  for (int32_t c = 0; c < count; ++c) results[c] = layer->is_average ? 0 : INT32_MIN;
  for (int32_t row = Max(corner.row, 0); row < end_row; ++row) {
    for (int32_t column = Max(corner.column, 0); column < end_column; ++column, ++taps) {
      const int32_t position = (corner.image + row) * window->columns.size + column;
      const Cursor from = CursorAt(x, &window->input, position * window->input_channels + channel);
      for (int32_t c = 0; c < count; ++c) {
        const int32_t code = Load(from.bytes, from.index + c, from.bits);
        results[c] = layer->is_average ? results[c] + code : Max(results[c], code);
      }
    }
  }
  return taps;
}

/* Rounds a tie away from zero, as training does. */
static inline int32_t RoundedMean(int32_t sum, uint32_t count) {
  const uint32_t size = sum < 0 ? 0u - (uint32_t)sum : (uint32_t)sum;
  const int32_t mean = (int32_t)((size + count / 2) / count);
  return sum < 0 ? -mean : mean;
}

static void Pool(const Pooling* layer, void* y, const void* x, int32_t first, int32_t end) {
  const Window* window = &layer->window;
  const int32_t channels = window->output_channels;
  int32_t results[POOLED_AT_ONCE];
  for (int32_t pixel = first / channels; pixel < Min(end / channels, window->pixels); ++pixel) {
    const Cursor to = CursorAt(y, &window->output, pixel * channels);
    for (int32_t channel = 0; channel < channels; channel += POOLED_AT_ONCE) {
      const int32_t count = Min(POOLED_AT_ONCE, channels - channel);
      const int32_t taps = PoolWindow(layer, x, pixel, channel, count, results);
      for (int32_t c = 0; c < count; ++c) {
        const int32_t code =
            layer->is_average ? RoundedMean(results[c], (uint32_t)taps) : results[c];
        Store(to.bytes, to.index + channel + c, to.bits, code);
      }
    }
  }
}
