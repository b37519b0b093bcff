// Computes a channel's grid from its range. keras_qdq/ops/_bounds.py and _portable_raw.py do the
// same operations in Python, and give the same bits.

#ifndef KERAS_QDQ_KERNELS_GRID_H_
#define KERAS_QDQ_KERNELS_GRID_H_

#include "kernels/kernels.h"
#include "kernels/passes.h"
#include "kernels/scalar.h"

namespace qdq {

// Returns the grid of QuantizeAndDequantize for the range [low, high]. If the range has no valid
// grid, the quantization step is NaN.
template <class R>
QDQ_HOST_DEVICE RangePass::Channel<R> RangeGrid(R low, R high, const IntType& format) {
  const R quant_min = static_cast<R>(format.quant_min);
  const R quant_max = static_cast<R>(format.quant_max);
  // A tiny range would overflow these to infinity, and the result to NaN.
  const R by_low = quant_min * low > 0 ? scalar::AtMost(quant_min / low, kLargest<R>) : kLargest<R>;
  const R by_high =
      quant_max * high > 0 ? scalar::AtMost(quant_max / high, kLargest<R>) : kLargest<R>;

  const bool valid = -kLargest<R> <= low && low <= high && high <= kLargest<R>;
  if (valid && by_low < by_high) {
    const R step = low / quant_min;
    return {low, quant_max * step, by_low, step};
  }
  if (valid && quant_max > 0) {
    const R step = high / quant_max;
    return {quant_min * step, high, by_high, step};
  }
  return {low, high, kNaN<R>, kNaN<R>};
}

// The range that a quantizer has observed, with low <= 0 <= high. Exactly (0, 0) means that it has
// seen no data, and (0, kZerosOnly) that it has seen only zeros.
struct Bounds {
  static constexpr float kZerosOnly = 1e-30f;

  float low, high;

  QDQ_HOST_DEVICE bool unseen() const { return low == 0 && high == 0; }
  QDQ_HOST_DEVICE bool blank() const { return high - low <= kZerosOnly; }

  // Load and Store access column `index` of a tensor of shape [2, count].
  QDQ_HOST_DEVICE static Bounds Load(const float* tensor, int64_t count, int64_t index) {
    return {tensor[index], tensor[count + index]};
  }
  QDQ_HOST_DEVICE void Store(float* tensor, int64_t count, int64_t index) const {
    tensor[index] = low;
    tensor[count + index] = high;
  }
};

QDQ_HOST_DEVICE inline Bounds FromExtremes(const Pair<double>& extremes) {
  const Bounds bounds{
      static_cast<float>(scalar::Clip<double>(extremes.first, -kLargest<float>, 0)),
      static_cast<float>(scalar::Clip<double>(extremes.second, 0, kLargest<float>))};
  const bool zeros_only = extremes.first <= extremes.second && bounds.blank();
  return zeros_only ? Bounds{0, Bounds::kZerosOnly} : bounds;
}

QDQ_HOST_DEVICE inline Bounds Unite(Bounds a, Bounds b) {
  return {scalar::AtMost(a.low, b.low), scalar::AtLeast(a.high, b.high)};
}

QDQ_HOST_DEVICE inline Bounds Update(Bounds bounds, Bounds observed, float momentum) {
  if (observed.unseen()) return bounds;
  if (bounds.blank()) return observed;
  if (momentum < 0) return Unite(bounds, observed);
  return {bounds.low * momentum + observed.low * (1 - momentum),
          bounds.high * momentum + observed.high * (1 - momentum)};
}

struct ScaleAndZeroPoint {
  float scale, zero_point;
};

// Returns the smallest power of two that is at least `x`, which must be normal and positive. If
// that power would overflow, it returns the largest power of two that a float holds.
QDQ_HOST_DEVICE inline float NextPowerOfTwo(float x) {
  int exponent;
  const bool is_one_already = frexpf(x, &exponent) == 0.5f;
  return ldexpf(1, is_one_already || exponent > 127 ? exponent - 1 : exponent);
}

QDQ_HOST_DEVICE inline ScaleAndZeroPoint Cover(Bounds bounds, const IntType& format) {
  if (bounds.unseen()) return {0, 0};
  const float quant_min = static_cast<float>(format.quant_min);
  const float quant_max = static_cast<float>(format.quant_max);
  const float steps = format.symmetric ? quant_max : quant_max - quant_min;
  // Both ends are halved, so that the width cannot overflow.
  float scale = format.symmetric ? bounds.high / steps
                                 : (bounds.high * 0.5f - bounds.low * 0.5f) / (steps / 2);
  if (format.symmetric && quant_min < 0) scale = scalar::AtLeast(scale, bounds.low / quant_min);
  if (bounds.blank() || scale < kSmallestNormal<float>) {
    bounds = {0, 1};
    scale = 1 / steps;
  }
  scale = scalar::AtMost(scale, kLargest<float>);
  if (format.power_of_two) scale = NextPowerOfTwo(scale);
  if (format.symmetric) return {scale, 0};
  return {scale, scalar::Clip(scalar::Round(quant_min - bounds.low / scale), quant_min, quant_max)};
}

template <class R>
QDQ_HOST_DEVICE Grid<R> AffineGrid(R scale, R zero_point, const IntType& format) {
  const R zero = scalar::Round(zero_point);
  return {scale, static_cast<R>(format.quant_min) - zero, static_cast<R>(format.quant_max) - zero};
}

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_GRID_H_
