// The two SIMD loops that carry out every pass on the CPU. Each does a range of a job's units.

#ifndef KERAS_QDQ_KERNELS_CPU_LOOPS_H_
#define KERAS_QDQ_KERNELS_CPU_LOOPS_H_

#include <cstddef>
#include <cstdint>

#include "kernels/passes.h"
#include "kernels/types.h"

namespace qdq {

constexpr size_t kCacheLine = 64;
constexpr int64_t kMaxLanes = 16;  // The most lanes of any compiled instruction set.

// How many constants each channel of a pass has.
template <class P>
constexpr int64_t kConstants = sizeof(ChannelOf<P, float>) / sizeof(float);

// Processing several rows together spreads the cost of loading their constants and totals.
constexpr int64_t kRowsAtOnce = 4;

// The job for a long `inner`. A run is `inner` consecutive elements of one channel, and a unit is a
// piece of a run. The channel's constants are broadcast to every lane.
template <class P, class R>
struct RunsJob {
  P pass;
  Tensors tensors;
  const R* channels;  // [channels, kConstants]
  int64_t pieces_per_run, piece_size;
  Pair<R>* partials;  // [units]
};

// The job for a short `inner`. The tensor is seen as a matrix with `width` columns, and each column
// belongs to one channel. A unit is several rows. The last row may be short.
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
