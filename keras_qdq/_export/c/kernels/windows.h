/* The code that convolutions and poolings share. Tensors are [batch, rows, columns, channels]. */
#pragma once

#include "packing.h"

/* How a window slides along the rows or along the columns. */
typedef struct {
  int32_t size;
  int32_t results;
  int32_t taps;
  int32_t stride;
  int32_t dilation;
  int32_t padding; /* The padding before the first position. */
} Axis;

typedef struct {
  Axis rows;
  Axis columns;
  int32_t input_channels;
  int32_t output_channels;
  int32_t pixels; /* The number of output pixels in the whole batch. */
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

/* Copies the input under one window into `patch`, as [rows, width, channels]. It takes `channels`
   channels from `first_channel` on, and `width` columns that are `spacing` apart. Positions in the
   padding get the zero point. */
static void GatherPatch(int8_t* patch, const Window* window, const void* x, int32_t pixel,
                        int32_t width, int32_t spacing, int32_t first_channel, int32_t channels) {
  const Axis *rows = &window->rows, *columns = &window->columns;
  const Corner corner = CornerOf(window, pixel);
  const int32_t depth = window->input_channels, bytes = channels << (window->input.bits > 8);
  /* The columns from `left` up to `right` lie inside the image. */
  const int32_t left = Clamp((spacing - 1 - corner.column) / spacing, 0, width);
  const int32_t right = Clamp((spacing - 1 - corner.column + columns->size) / spacing, left, width);
  const int32_t run = spacing == 1 && channels == depth ? right - left : 1;
  const int32_t start = (corner.column + left * spacing) * depth + first_channel;
  for (int32_t i = 0; i < rows->taps; ++i, patch += width * bytes) {
    const int32_t row = corner.row + i * rows->dilation;
    const int is_inside = row >= 0 && row < rows->size;
    int32_t index = (corner.image + row) * columns->size * depth + start;
    if (!is_inside || right - left < width)
      FillBytes(patch, window->input.zero_point, width * bytes);
    for (int32_t j = left; is_inside && j < right; j += run, index += spacing * depth) {
      ReadCodes(patch + j * bytes, x, &window->input, index, run * channels);
    }
  }
}
