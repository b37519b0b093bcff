// A function of values that lie on a grid, read from a table of all its results. On the CPU only.

#ifndef KERAS_QDQ_KERNELS_LOOK_UP_H_
#define KERAS_QDQ_KERNELS_LOOK_UP_H_

#include <cstdint>

namespace qdq {

// Entry i is the result for `(first + i) * scale`. There is at least one.
struct Table {
  const float* entries;
  int32_t size;
  float scale, first;
};

// Takes the nearest entry, whatever the value and the scale. NaN stays NaN. `out` may be `x`.
void LookUp(const Table& table, const float* x, float* out, int64_t size);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_LOOK_UP_H_
