/* The layers that read their input at positions which another tensor gives. */
#include "lines.h"

typedef struct {
  int32_t size;   /* The size of the axis that the ids index. */
  int32_t stride; /* The stride of that axis. */
} Choices;

/* Copies the row for one id. A negative id counts from the end, and an id beyond the table takes
   the nearest row. */
static void Gather(const Line* line) {
  const Choices* choices = (const Choices*)line->settings;
  Cursor ids = line->x[1];
  const int32_t id = Take(&ids);
  Line row = *line;
  row.x[0].index += Clamp(id < 0 ? id + choices->size : id, 0, choices->size - 1) * choices->stride;
  Copy(&row);
}

typedef struct {
  int32_t row_stride;
  int32_t column_stride;
} Image;

/* Computes the channels of one pixel, whose row and column have 15 fractional bits. */
static void ResizeBilinear(const Line* line) {
  const Image* image = (const Image*)line->settings;
  Cursor x = line->x[0], rows = line->x[1], columns = line->x[2], y = line->y;
  const int32_t row = Take(&rows), column = Take(&columns);
  const int32_t down = row & 32767, right = column & 32767;
  /* A neighbour with no weight may lie outside the image, so it is not read. */
  const int32_t below = down ? image->row_stride : 0, beside = right ? image->column_stride : 0;
  x.index += (row >> 15) * image->row_stride + (column >> 15) * image->column_stride;
  for (int32_t n = line->count; n > 0; --n, x.index += x.step) {
    int64_t sum = 0;
    for (int corner = 0; corner < 4; ++corner) {
      const int32_t index = x.index + (corner & 1 ? beside : 0) + (corner & 2 ? below : 0);
      const int32_t weight =
          (corner & 1 ? right : 32768 - right) * (corner & 2 ? down : 32768 - down);
      sum += (int64_t)weight * (Load(x.bytes, index, x.bits) - x.zero_point);
    }
    Put(&y, (int32_t)((sum + (1 << 29)) >> 30));
  }
}
