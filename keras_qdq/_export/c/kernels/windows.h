/* What convolutions and poolings share. Their tensors are [batch, rows, columns, channels]. */
#pragma once

#include "packing.h"

/* How a window slides along the rows or along the columns. */
typedef struct {
  int32_t size;
  int32_t results;
  int32_t taps;
  int32_t stride;
  int32_t dilation;
  int32_t padding; /* Before the first position. */
} Axis;

typedef struct {
  Axis rows;
  Axis columns;
  int32_t input_channels;
  int32_t output_channels;
  int32_t pixels; /* Of the result, in the whole batch. */
  Layout input;
  Layout output;
} Window;

/* The position of a window's first tap, which may lie in the padding. */
typedef struct {
  int32_t image; /* The number of rows in the images before this one. */
  int32_t row;
  int32_t column;
} Corner;

static inline Corner CornerOf(const Window* window, int32_t pixel) {
  const Axis *rows = &window->rows, *columns = &window->columns;
  const int32_t line = pixel / columns->results;
  const Corner corner = {line / rows->results * rows->size,
                         line % rows->results * rows->stride - rows->padding,
                         pixel % columns->results * columns->stride - columns->padding};
  return corner;
}

static inline int IsInside(int32_t position, int32_t size) {
  return (uint32_t)position < (uint32_t)size;
}

/* Copies the codes under the window of one pixel, for `channels` channels from `first_channel`.
   The patch is [rows, columns, channels], and has the zero point for each tap in the padding. */
static void GatherPatch(int8_t* patch, const Window* window, const void* x, int32_t pixel,
                        int32_t first_channel, int32_t channels) {
  const Axis *rows = &window->rows, *columns = &window->columns;
  const Corner corner = CornerOf(window, pixel);
  const int32_t depth = window->input_channels, tap_bytes = channels << (window->input.bits > 8);
  const int are_adjacent = columns->dilation == 1 && channels == depth;
  for (int32_t i = 0; i < rows->taps; ++i) {
    const int32_t row = corner.row + i * rows->dilation;
    int32_t run; /* The taps that are handled at once. */
    for (int32_t j = 0; j < columns->taps; j += run, patch += run * tap_bytes) {
      const int32_t column = corner.column + j * columns->dilation;
      if (IsInside(row, rows->size) && IsInside(column, columns->size)) {
        const int32_t index = ((corner.image + row) * columns->size + column) * depth;
        run = are_adjacent ? Min(columns->taps - j, columns->size - column) : 1;
        ReadCodes(patch, x, &window->input, index + first_channel, run * channels);
      } else {
        run = IsInside(row, rows->size) ? 1 : columns->taps;
        FillBytes(patch, window->input.zero_point, run * tap_bytes);
      }
    }
  }
}
