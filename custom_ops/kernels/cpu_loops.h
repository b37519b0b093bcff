// The two SIMD loops that carry out every pass on the CPU. Each does a range of a job's units.

#ifndef KERAS_QDQ_KERNELS_CPU_LOOPS_H_
#define KERAS_QDQ_KERNELS_CPU_LOOPS_H_

#include <cstddef>
#include <cstdint>

#include "kernels/passes.h"
#include "kernels/types.h"

namespace qdq {

constexpr size_t kCacheLine = 64;
constexpr int64_t kMaxLanes = 16;  // Of any instruction set that is compiled.

// How many constants each channel of a pass has.
template <class P>
constexpr int64_t kConstants = sizeof(ChannelOf<P, float>) / sizeof(float);

// Taking rows together spreads the cost of loading their constants and totals.
constexpr int64_t kRowsAtOnce = 4;

// For a long `inner`: a unit is a piece of one channel's run, whose constants fill every lane.
template <class P, class R>
struct RunsJob {
  P pass;
  Tensors tensors;
  const R* channels;  // [channels, kConstants]
  int64_t pieces_per_run, piece_size;
  Pair<R>* partials;  // [units]
};

// For a short `inner`: the tensor is a matrix with `width` columns, of which each always belongs to
// the same channel. A unit is some rows. The last row may be short.
template <class P, class R>
struct RowsJob {
  P pass;
  Tensors tensors;
  int64_t width, padded_width, rows_per_unit;
  const R* table;  // [kConstants, padded_width]
  R* partials;     // [units, 2, padded_width]
};

template <class Job>
void RunUnits(const Job& job, int64_t begin, int64_t end);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_CPU_LOOPS_H_
