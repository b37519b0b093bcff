/* Walks over tensors of any shape. Every layer without a window is a function of one line of
   values. */
#pragma once

#include "tensors.h"

/* A tensor as a walk sees it. Strides let it be transposed, sliced or broadcast without a copy. */
typedef struct {
  Layout layout;
  int32_t start;
  int32_t strides[MOST_AXES];
} View;

/* A run of values along the last axis of a walk. */
typedef struct {
  const void* settings; /* Each line function has its own type of settings. */
  int32_t count;
  Cursor y;
  Cursor x[3];
} Line;

typedef struct {
  void (*function)(const Line* line);
  const void* settings;
  int32_t rank;
  int32_t sizes[MOST_AXES];
  int32_t view_count;
  const View* views; /* The result, and then each operand. */
} Walk;

/* Calls the walk's function on the lines that cover the positions from `first` up to `end`. A line
   is split where a piece of a tensor ends. */
static void Traverse(const Walk* walk, void* y, const void* a, const void* b, const void* c,
                     int32_t first, int32_t end) {
  const void* const tensors[4] = {y, a, b, c};
  const int32_t last = walk->rank - 1;
  int32_t position[MOST_AXES] = {0}, lines;
  Line line;
  Cursor* const cursors[4] = {&line.y, &line.x[0], &line.x[1], &line.x[2]};
  line.settings = walk->settings;
  for (; first < end; first += line.count) {
    int32_t rest = first;
    for (int32_t axis = last; axis >= 0; rest /= walk->sizes[axis--]) {
      position[axis] = rest % walk->sizes[axis];
    }
    if (rest) return; /* The last strip may reach beyond the tensor. */
    line.count = Min(walk->sizes[last] - position[last], end - first);
    /* Whole lines that follow along the second-to-last axis need only one stride each, so their
       positions are not computed again. */
    lines = last > 0 && !position[last] ? walk->sizes[last - 1] - position[last - 1] : 1;
    lines = Min(lines, (end - first) / line.count);
    for (int32_t n = 0; n < walk->view_count; ++n) {
      const View* view = &walk->views[n];
      int32_t index = view->start;
      for (int32_t axis = 0; axis <= last; ++axis) index += position[axis] * view->strides[axis];
      *cursors[n] = CursorAt(tensors[n], &view->layout, index);
      cursors[n]->step = view->strides[last];
      line.count = Min(line.count, cursors[n]->room);
      lines = Min(lines, cursors[n]->room / line.count);
    }
    for (walk->function(&line); --lines > 0; walk->function(&line), first += line.count) {
      for (int32_t n = 0; n < walk->view_count; ++n)
        cursors[n]->index += walk->views[n].strides[last - 1];
    }
  }
}

/* Returns the address of the cursor's value, which must take one byte. */
static inline int8_t* BytesOf(const Cursor* cursor) {
  return (int8_t*)cursor->bytes + cursor->index;
}

/* A binary function for values that need no rescaling: indices, flags, or codes on one grid. */
typedef struct {
  int32_t (*function)(int32_t a, int32_t b);
} Operator;

static void Copy(const Line* line) {
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, Take(&x));
}
