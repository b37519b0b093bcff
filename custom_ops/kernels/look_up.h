// A function of values that lie on a grid, read from a table of all its results. On the CPU only.

#ifndef KERAS_QDQ_KERNELS_LOOK_UP_H_
#define KERAS_QDQ_KERNELS_LOOK_UP_H_

#include <cstdint>

namespace qdq {

// Entry i is the result for `(first + i) * scale`. A table has at least one entry.
struct Table {
  const float* entries;
  int32_t size;
  float scale, first;
};

// Maps each value to its nearest entry, for any value and scale. NaN stays NaN. `out` may be `x`.
void LookUp(const Table& table, const float* x, float* out, int64_t size);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_LOOK_UP_H_
