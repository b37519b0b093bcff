// Brings integer sums to the scale of an output, as a device's kernels do. On the CPU only.
// keras_qdq/ops/_rescaling.py has the formulas, and is the same in Python.

#ifndef KERAS_QDQ_KERNELS_RESCALE_H_
#define KERAS_QDQ_KERNELS_RESCALE_H_

#include <cstdint>

namespace qdq {

enum class Rounding { kFloat, kTwiceAway, kTwiceUp };

// The tensor is seen as rows of `width` elements, of which the last may be short. Each array has
// one entry per column.
struct RescaleJob {
  Rounding rounding;
  int64_t width;
  const double *offset, *multiplier, *shift;
  double low, high, unit;
};

// `out` may be `x`.
void Rescale(const RescaleJob& job, const float* x, float* out, int64_t size);
void Rescale(const RescaleJob& job, const double* x, double* out, int64_t size);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_RESCALE_H_
