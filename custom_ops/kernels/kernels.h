// The kernels' interface: one function per op, for any device. The caller has checked all sizes.
// Every pointer is to the device's memory, and no function waits for a GPU.

#ifndef KERAS_QDQ_KERNELS_KERNELS_H_
#define KERAS_QDQ_KERNELS_KERNELS_H_

#include <cstdint>

#include "kernels/passes.h"
#include "kernels/types.h"

namespace qdq {

struct IntType {
  int64_t quant_min = 0, quant_max = 0;
  bool symmetric = false;
  bool half_up = false;
  bool power_of_two = false;  // Whether a scale computed from bounds must be a power of two.
};

// The ops applied to x before it is quantized. The arrays have one entry per channel, or are null.
template <class R>
struct Epilogue {
  const R* offset = nullptr;
  const R* gain = nullptr;
  // A batch norm's statistics. `live` is a 0/1 scalar: whether they come from the current batch.
  const R* mean = nullptr;
  const R* inverse_variance = nullptr;
  const R* live = nullptr;
  float floor = -kInfinity<float>, ceiling = kInfinity<float>;
};

struct RangeArgs {
  Tensors tensors;
  IntType format;
  bool range_given = false;
  // The given range, as arrays in x's storage type. If they are null, the two constants are used.
  const void* min = nullptr;
  const void* max = nullptr;
  float constant_min = 0, constant_max = 0;
};

// Below, `grids` is the number of channels, or 1 if they all share a grid.

template <class R>
struct SnapArgs {
  Tensors tensors;
  IntType format;
  const R* scale;
  const R* zero_point;
  bool strict;  // Whether a scale that is not positive and finite gives NaN.
};

template <class R>
struct QuantizeArgs {
  Tensors tensors;
  IntType format;
  Epilogue<R> epilogue;
  int64_t grids;
  const float* bounds;   // [2, grids]
  const float* shared;   // [2, grids], or null.
  const float* enabled;  // A 0/1 scalar.
  const float* observe;  // A 0/1 scalar.
  float momentum;        // Negative for a running min and max.
  float* new_bounds;     // [2, grids]
  float* scale;          // [grids]
  float* zero_point;     // [grids]
};

template <class R>
struct SnapGradArgs {
  Tensors tensors;
  IntType format;
  Epilogue<R> epilogue;
  int64_t grids;
  const R* scale;
  const R* zero_point;
  bool masked;  // Whether the gradient is zero outside the grid's range.
  // Each gradient is null unless it is wanted. d_scale and d_zero_point are set together.
  R* d_scale;
  R* d_zero_point;
  R* d_offset;
  R* d_gain;
};

// Defined in kernels-inl.h, and instantiated by cpu_device.cc and cuda_device.cu.
template <class Device, class R>
struct Kernels {
  using Team = typename Device::Team;

  // These two functions return each channel's grid, which lives as long as `device`. A channel that
  // has no valid grid gets a NaN `step` or `scale`, and NaN output.
  static const RangePass::Channel<R>* QuantizeAndDequantize(Device& device, const RangeArgs& args);
  static const SnapChannel<R>* Snap(Device& device, const SnapArgs<R>& args);

  static void RangeGrad(Device& device, const Tensors& tensors, const void* min, const void* max);
  static void Quantize(Device& device, const QuantizeArgs<R>& args);
  static void SnapGrad(Device& device, const SnapGradArgs<R>& args);
  static void FiniteBounds(Device& device, const Tensors& tensors, float* bounds);
  static void ChannelMoments(Device& device, const Tensors& tensors, const float* live, R* mean,
                             R* variance);
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_KERNELS_H_
