// The passes that ops make over a large tensor: what each reads, writes and reduces, and the
// constants that it needs for each channel. rules-inl.h says what each does to an element.
//
// A `Channel<V>` contains only consecutive Vs, so that a device may rearrange it freely.

#ifndef KERAS_QDQ_KERNELS_PASSES_H_
#define KERAS_QDQ_KERNELS_PASSES_H_

#include "kernels/types.h"

namespace qdq {

// clip(x * gain + offset, floor, ceiling). A NaN floor or ceiling means that there is none.
template <class V>
struct Activation {
  V gain, offset, floor, ceiling;
};

// The values `k * scale` for the integers k from `low` to `high`. A scale of 0 stands for every
// real number: such a channel is not quantized.
template <class V>
struct Grid {
  V scale, low, high;
};

enum Access { kReadOnly = 0, kReadsGradient = 1, kWrites = 2 };

template <int kAccess, Reduction kKind = Reduction::kNone>
struct Pass {
  static constexpr bool reads_gradient = kAccess & kReadsGradient;
  static constexpr bool writes = kAccess & kWrites;
  static constexpr bool reduces = kKind != Reduction::kNone;
  static constexpr Reduction reduction = kKind;
};

// The pass of QuantizeAndDequantize V1 to V4, which multiply by the inverse quantization step.
struct RangePass : Pass<kWrites> {
  template <class V>
  struct Channel {
    V low, high, inverse_step, step;
  };
  bool half_up;
};

// The pass of QuantizeAndDequantizeV4Grad.
struct RangeGradPass : Pass<kReadsGradient | kWrites> {
  template <class V>
  struct Channel {
    V low, high;
  };
};

// Finds the smallest and the largest finite activation.
struct ObservePass : Pass<kReadOnly, Reduction::kExtremes> {
  template <class V>
  using Channel = Activation<V>;
};

template <class V>
struct SnapChannel {
  Activation<V> activation;
  Grid<V> grid;
};

// Applies the activation and rounds to the grid. With kObserves, it also finds the extremes.
template <bool kObserves>
struct SnapPass : Pass<kWrites, kObserves ? Reduction::kExtremes : Reduction::kNone> {
  template <class V>
  using Channel = SnapChannel<V>;
  bool half_up;
};

// Sums the gradients of the scale and the zero point, as in LSQ and LSQ+.
struct GridGradPass : Pass<kReadsGradient, Reduction::kSums> {
  template <class V>
  using Channel = SnapChannel<V>;
  bool half_up;
};

template <class V>
struct GradChannel {
  Activation<V> activation;
  Grid<V> grid;
  V mean;
};

// Writes g * gain, and sums g and g * (x - mean). Here g is the incoming gradient, masked by the
// grid's range and by the activation's clip.
template <int kAccess, Reduction kKind>
struct SnapGradPass : Pass<kReadsGradient | kAccess, kKind> {
  template <class V>
  using Channel = GradChannel<V>;
};

// Computes the gradient of x through a batch norm that uses the batch's own statistics.
struct BatchNormGradPass : Pass<kReadsGradient | kWrites> {
  template <class V>
  struct Channel {
    GradChannel<V> base;
    V intercept, slope;  // The statistics subtract intercept + slope * (x - mean) from g.
  };
};

// Sums x - shift and its square.
struct MomentsPass : Pass<kReadOnly, Reduction::kSums> {
  template <class V>
  struct Channel {
    V shift;
  };
};

template <class P, class V>
using ChannelOf = typename P::template Channel<V>;

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_PASSES_H_
