// Each op as a few passes and the per-channel work between them, written once for every device.
//
// A Device offers these, and carries them out in order:
//
//   T* Allocate<T>(n)    Scratch memory that lives as long as the device object. If there is none,
//                        ok() turns false and the device does nothing more.
//   Clear(memory, bytes) Writes zeros.
//   ForEach(n, f)        Calls f(0) to f(n - 1), in any order.
//   Sweep(pass, tensors, channels, totals, gate)
//                        Applies a pass to every element, unless `gate` points to false.
//
// Flags arrive in device memory. Branching on one would make the host wait for the GPU, so a choice
// between passes is written as several gated sweeps, of which one runs.

#ifndef KERAS_QDQ_KERNELS_KERNELS_INL_H_
#define KERAS_QDQ_KERNELS_KERNELS_INL_H_

#include "kernels/grid.h"
#include "kernels/kernels.h"
#include "kernels/passes.h"
#include "kernels/scalar.h"

namespace qdq {

template <class R>
QDQ_HOST_DEVICE Activation<R> ActivationOf(const Epilogue<R>& p, int64_t channel) {
  return {p.gain ? p.gain[channel] : R{1}, p.offset ? p.offset[channel] : -R{0},
          p.floor > -kInfinity<float> ? R{p.floor} : kNaN<R>,
          p.ceiling < kInfinity<float> ? R{p.ceiling} : kNaN<R>};
}

template <class Device>
Totals AllocateTotals(Device& device, int64_t count) {
  return {device.template Allocate<Pair<double>>(count), count};
}

template <class Device, class R>
void FindExtremes(Device& device, const Tensors& tensors, const Epilogue<R>& epilogue,
                  Totals extremes, const bool* gate = nullptr) {
  auto* channels = device.template Allocate<Activation<R>>(tensors.layout.channels);
  device.ForEach(tensors.layout.channels, [=] QDQ_HOST_DEVICE(int64_t c) {
    if (!gate || *gate) channels[c] = ActivationOf(epilogue, c);
  });
  device.Sweep(ObservePass{}, tensors, channels, extremes, gate);
}

template <class Device, class R>
const RangePass::Channel<R>* Kernels<Device, R>::QuantizeAndDequantize(Device& device,
                                                                       const RangeArgs& args) {
  const int64_t count = args.tensors.layout.channels;
  auto* channels = device.template Allocate<RangePass::Channel<R>>(count);
  if (args.range_given) {
    device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
      const Storage storage = args.tensors.storage;
      const R low = args.min ? scalar::Read<R>(storage, args.min, c) : args.constant_min;
      const R high = args.max ? scalar::Read<R>(storage, args.max, c) : args.constant_max;
      channels[c] = RangeGrid(low, high, args.format);
    });
  } else {
    const Totals extremes = AllocateTotals(device, count);
    FindExtremes(device, args.tensors, Epilogue<R>{}, extremes);
    device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
      const R low = static_cast<R>(scalar::AtMost(extremes.values[c].first, 0.0));
      const R high = static_cast<R>(scalar::AtLeast(extremes.values[c].second, 0.0));
      RangePass::Channel<R> grid = RangeGrid(low, high, args.format);
      // TensorFlow does not clip to a found range, so these limits must spare the data that set it.
      if (args.format.quant_min < 0) grid.low = scalar::AtMost(grid.low, low);
      grid.high = scalar::AtLeast(grid.high, high);
      channels[c] = grid;
    });
  }
  device.Sweep(RangePass{{}, args.format.half_up}, args.tensors, channels);
  return channels;
}

template <class Device, class R>
void Kernels<Device, R>::RangeGrad(Device& device, const Tensors& tensors, const void* min,
                                   const void* max) {
  auto* channels = device.template Allocate<RangeGradPass::Channel<R>>(tensors.layout.channels);
  device.ForEach(tensors.layout.channels, [=] QDQ_HOST_DEVICE(int64_t c) {
    channels[c] = {scalar::Read<R>(tensors.storage, min, c),
                   scalar::Read<R>(tensors.storage, max, c)};
  });
  device.Sweep(RangeGradPass{}, tensors, channels);
}

template <class Device, class R>
const SnapChannel<R>* Kernels<Device, R>::Snap(Device& device, const SnapArgs<R>& args) {
  auto* channels = device.template Allocate<SnapChannel<R>>(args.tensors.layout.channels);
  device.ForEach(args.tensors.layout.channels, [=] QDQ_HOST_DEVICE(int64_t c) {
    const R scale = args.scale[c], zero_point = args.zero_point[c];
    const bool valid = scale > 0 && scale <= kLargest<R> && zero_point - zero_point == 0;
    channels[c] = {ActivationOf(Epilogue<R>{}, c),
                   AffineGrid(valid || !args.strict ? scale : kNaN<R>, zero_point, args.format)};
  });
  device.Sweep(SnapPass<false>{{}, args.format.half_up}, args.tensors, channels);
  return channels;
}

// When Quantize observes. Exactly one of `meanwhile` and `only_snap` is set.
struct ObserveGates {
  bool beforehand;  // A blank channel needs this batch's range before it can be rounded.
  bool meanwhile;
  bool only_snap;
};

template <class Device, class R>
void Kernels<Device, R>::Quantize(Device& device, const QuantizeArgs<R>& args) {
  const int64_t grids = args.grids, count = args.tensors.layout.channels;
  auto* gates = device.template Allocate<ObserveGates>(1);
  auto* channels = device.template Allocate<SnapChannel<R>>(count);
  const Totals extremes = AllocateTotals(device, grids);
  if (!device.ok()) return;

  device.ForEach(1, [=] QDQ_HOST_DEVICE(int64_t) {
    const bool observe = *args.observe != 0;
    bool blank = false;
    for (int64_t g = 0; observe && !blank && g < grids; ++g) {
      blank = Bounds::Load(args.bounds, grids, g).blank();
    }
    *gates = {blank, observe && !blank, !observe || blank};
  });
  FindExtremes(device, args.tensors, args.epilogue, extremes, &gates->beforehand);

  device.ForEach(grids, [=] QDQ_HOST_DEVICE(int64_t g) {
    Bounds bounds = Bounds::Load(args.bounds, grids, g);
    if (gates->beforehand && bounds.blank()) {
      bounds = Update(bounds, FromExtremes(extremes.values[g]), args.momentum);
    }
    if (args.shared) bounds = Unite(bounds, Bounds::Load(args.shared, grids, g));
    const ScaleAndZeroPoint grid = Cover(bounds, args.format);
    args.scale[g] = *args.enabled != 0 ? grid.scale : 0;
    args.zero_point[g] = grid.zero_point;
  });
  device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
    const int64_t g = grids == 1 ? 0 : c;
    channels[c] = {ActivationOf(args.epilogue, c),
                   AffineGrid<R>(args.scale[g], args.zero_point[g], args.format)};
  });
  const bool half_up = args.format.half_up;
  device.Sweep(SnapPass<true>{{}, half_up}, args.tensors, channels, extremes, &gates->meanwhile);
  device.Sweep(SnapPass<false>{{}, half_up}, args.tensors, channels, {}, &gates->only_snap);

  device.ForEach(grids, [=] QDQ_HOST_DEVICE(int64_t g) {
    Bounds bounds = Bounds::Load(args.bounds, grids, g);
    if (*args.observe != 0) {
      bounds = Update(bounds, FromExtremes(extremes.values[g]), args.momentum);
    }
    bounds.Store(args.new_bounds, grids, g);
  });
}

template <class Device, class R>
void GridGrad(Device& device, const SnapGradArgs<R>& args) {
  auto* channels = device.template Allocate<SnapChannel<R>>(args.tensors.layout.channels);
  const Totals sums = AllocateTotals(device, args.grids);
  device.ForEach(args.tensors.layout.channels, [=] QDQ_HOST_DEVICE(int64_t c) {
    const int64_t g = args.grids == 1 ? 0 : c;
    channels[c] = {ActivationOf(args.epilogue, c),
                   AffineGrid(args.scale[g], args.zero_point[g], args.format)};
  });
  device.Sweep(GridGradPass{{}, args.format.half_up}, args.tensors, channels, sums);
  device.ForEach(args.grids, [=] QDQ_HOST_DEVICE(int64_t g) {
    args.d_scale[g] = static_cast<R>(sums.values[g].first);
    args.d_zero_point[g] = static_cast<R>(sums.values[g].second);
  });
}

struct BatchNormGates {
  bool live, frozen;
};

template <class Device, class R>
void Kernels<Device, R>::SnapGrad(Device& device, const SnapGradArgs<R>& args) {
  if (args.d_scale) GridGrad(device, args);  // First, since dx may overwrite dy.

  const Tensors& tensors = args.tensors;
  const Epilogue<R> epilogue = args.epilogue;
  const int64_t count = tensors.layout.channels;
  auto* channels = device.template Allocate<GradChannel<R>>(count);
  device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
    const int64_t g = args.grids == 1 ? 0 : c;
    channels[c] = {ActivationOf(epilogue, c),
                   AffineGrid(args.masked ? args.scale[g] : 0, args.zero_point[g], args.format),
                   epilogue.mean ? epilogue.mean[c] : 0};
  });
  if (!args.d_offset) {
    device.Sweep(SnapGradPass<kWrites, Reduction::kNone>{}, tensors, channels);
    return;
  }

  auto* gates = device.template Allocate<BatchNormGates>(1);
  auto* corrected = device.template Allocate<BatchNormGradPass::Channel<R>>(count);
  const Totals sums = AllocateTotals(device, count);
  if (!device.ok()) return;
  device.ForEach(1, [=] QDQ_HOST_DEVICE(int64_t) {
    const bool live = epilogue.live && *epilogue.live != 0;
    *gates = {live, !live};
  });
  device.Sweep(SnapGradPass<kWrites, Reduction::kSums>{}, tensors, channels, sums, &gates->frozen);
  device.Sweep(SnapGradPass<kReadOnly, Reduction::kSums>{}, tensors, channels, sums, &gates->live);
  const double weight = 1.0 / scalar::AtLeast<int64_t>(tensors.layout.outer, 1);
  device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
    const double plain = sums.values[c].first, centered = sums.values[c].second;
    args.d_offset[c] = static_cast<R>(plain);
    if (args.d_gain) args.d_gain[c] = static_cast<R>(centered + channels[c].mean * plain);
    if (gates->live) {
      corrected[c] = {channels[c], static_cast<R>(plain * weight),
                      static_cast<R>(centered * weight * epilogue.inverse_variance[c])};
    }
  });
  device.Sweep(BatchNormGradPass{}, tensors, corrected, {}, &gates->live);
}

template <class Device, class R>
void Kernels<Device, R>::FiniteBounds(Device& device, const Tensors& tensors, float* bounds) {
  const Totals extremes = AllocateTotals(device, tensors.layout.channels);
  FindExtremes(device, tensors, Epilogue<R>{}, extremes);
  device.ForEach(extremes.count, [=] QDQ_HOST_DEVICE(int64_t c) {
    FromExtremes(extremes.values[c]).Store(bounds, extremes.count, c);
  });
}

// One pass is enough when it sums deviations from a value near the mean, so that the variance is
// not the small difference of two large numbers. The mean of a few spread-out rows is near enough.
template <class Device, class R>
void Kernels<Device, R>::ChannelMoments(Device& device, const Tensors& tensors, const float* live,
                                        R* mean, R* variance) {
  const int64_t rows = tensors.layout.outer, count = tensors.layout.channels;
  auto* gate = device.template Allocate<bool>(1);
  auto* channels = device.template Allocate<MomentsPass::Channel<R>>(count);
  const Totals sums = AllocateTotals(device, count);
  device.ForEach(1, [=] QDQ_HOST_DEVICE(int64_t) { *gate = *live != 0 && rows > 0; });
  device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
    if (!*gate) return;
    R shift = 0;
    for (int64_t eighths = 1; eighths < 8; eighths += 2) {
      shift += scalar::Read<R>(tensors.storage, tensors.x, rows * eighths / 8 * count + c) / 4;
    }
    channels[c] = {shift};
  });
  device.Sweep(MomentsPass{}, tensors, channels, sums, gate);
  device.ForEach(count, [=] QDQ_HOST_DEVICE(int64_t c) {
    mean[c] = variance[c] = 0;
    if (!*gate) return;
    const double error = sums.values[c].first / rows;
    mean[c] = static_cast<R>(channels[c].shift + error);
    variance[c] =
        static_cast<R>(scalar::AtLeast(sums.values[c].second / rows - error * error, 0.0));
  });
}

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_KERNELS_INL_H_
