// Each op as a few passes and the per-channel work between them, written once for every device.
//
// The host allocates on a Device, and then gives it the whole op at once:
//
//   T* Allocate<T>(n)      Scratch memory that lives as long as the device object. If there is
//                          none, ok() turns false and the device does nothing more.
//   Clear(memory, bytes)   Writes zeros.
//   Run<R>(tensors, body)  Calls body(team), where the device's memory can be read.
//
// The body consists of these stages, which the Team runs in order:
//
//   ForEach(n, f)                  Calls f(0) to f(n - 1), in any order.
//   Sweep(pass, channels, totals)  Applies a pass to every element of the tensors.
//
// On a GPU every thread runs the body, and all threads must run the same stages. So between two
// stages the body may read the op's inputs, but nothing that a stage wrote. To test many inputs
// there, Any(n, f) returns whether f is true for any of 0 to n - 1.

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

template <class Team, class R>
QDQ_DEVICE void FindExtremes(Team& team, int64_t count, const Epilogue<R>& epilogue,
                             Activation<R>* activations, Totals extremes) {
  team.ForEach(count, [&](int64_t c) { activations[c] = ActivationOf(epilogue, c); });
  team.Sweep(ObservePass{}, activations, extremes);
}

template <class Device, class R>
const RangePass::Channel<R>* Kernels<Device, R>::QuantizeAndDequantize(Device& device,
                                                                       const RangeArgs& args) {
  const int64_t count = args.tensors.layout.channels, to_find = args.range_given ? 0 : count;
  auto* channels = device.template Allocate<RangePass::Channel<R>>(count);
  auto* activations = device.template Allocate<Activation<R>>(to_find);
  const Totals extremes = AllocateTotals(device, to_find);
  device.template Run<R>(args.tensors, [=] QDQ_DEVICE(Team& team) {
    if (args.range_given) {
      team.ForEach(count, [&](int64_t c) {
        const Storage storage = args.tensors.storage;
        const R low = args.min ? scalar::Read<R>(storage, args.min, c) : args.constant_min;
        const R high = args.max ? scalar::Read<R>(storage, args.max, c) : args.constant_max;
        channels[c] = RangeGrid(low, high, args.format);
      });
    } else {
      FindExtremes(team, count, Epilogue<R>{}, activations, extremes);
      team.ForEach(count, [&](int64_t c) {
        const R low = static_cast<R>(scalar::AtMost(extremes.values[c].first, 0.0));
        const R high = static_cast<R>(scalar::AtLeast(extremes.values[c].second, 0.0));
        RangePass::Channel<R> grid = RangeGrid(low, high, args.format);
        // TensorFlow does not clip to a range that it found in the data, so the limits are widened
        // to include that data.
        if (args.format.quant_min < 0) grid.low = scalar::AtMost(grid.low, low);
        grid.high = scalar::AtLeast(grid.high, high);
        channels[c] = grid;
      });
    }
    team.Sweep(RangePass{{}, args.format.half_up}, channels);
  });
  return channels;
}

template <class Device, class R>
void Kernels<Device, R>::RangeGrad(Device& device, const Tensors& tensors, const void* min,
                                   const void* max) {
  auto* channels = device.template Allocate<RangeGradPass::Channel<R>>(tensors.layout.channels);
  device.template Run<R>(tensors, [=] QDQ_DEVICE(Team& team) {
    team.ForEach(tensors.layout.channels, [&](int64_t c) {
      channels[c] = {scalar::Read<R>(tensors.storage, min, c),
                     scalar::Read<R>(tensors.storage, max, c)};
    });
    team.Sweep(RangeGradPass{}, channels);
  });
}

template <class Device, class R>
const SnapChannel<R>* Kernels<Device, R>::Snap(Device& device, const SnapArgs<R>& args) {
  auto* channels = device.template Allocate<SnapChannel<R>>(args.tensors.layout.channels);
  device.template Run<R>(args.tensors, [=] QDQ_DEVICE(Team& team) {
    team.ForEach(args.tensors.layout.channels, [&](int64_t c) {
      const R scale = args.scale[c], zero_point = args.zero_point[c];
      const bool valid = scale > 0 && scale <= kLargest<R> && zero_point - zero_point == 0;
      channels[c] = {ActivationOf(Epilogue<R>{}, c),
                     AffineGrid(valid || !args.strict ? scale : kNaN<R>, zero_point, args.format)};
    });
    team.Sweep(SnapPass<false>{{}, args.format.half_up}, channels);
  });
  return channels;
}

template <class Device, class R>
void Kernels<Device, R>::Quantize(Device& device, const QuantizeArgs<R>& args) {
  const int64_t grids = args.grids, count = args.tensors.layout.channels;
  auto* activations = device.template Allocate<Activation<R>>(count);
  auto* channels = device.template Allocate<SnapChannel<R>>(count);
  const Totals extremes = AllocateTotals(device, grids);
  device.template Run<R>(args.tensors, [=] QDQ_DEVICE(Team& team) {
    const auto before = [&](int64_t g) { return Bounds::Load(args.bounds, grids, g); };
    const auto after = [&](int64_t g) {
      return Update(before(g), FromExtremes(extremes.values[g]), args.momentum);
    };
    // A blank channel needs this batch's range before it can be rounded.
    const bool observes = *args.observe != 0;
    const bool observes_first =
        observes && team.Any(grids, [&](int64_t g) { return before(g).blank(); });
    if (observes_first) FindExtremes(team, count, args.epilogue, activations, extremes);

    team.ForEach(grids, [&](int64_t g) {
      const Bounds known = observes_first ? after(g) : before(g);
      known.Store(args.new_bounds, grids, g);
      Bounds bounds = before(g).blank() ? known : before(g);
      if (args.shared) bounds = Unite(bounds, Bounds::Load(args.shared, grids, g));
      const ScaleAndZeroPoint grid = Cover(bounds, args.format);
      args.scale[g] = *args.enabled != 0 ? grid.scale : 0;
      args.zero_point[g] = grid.zero_point;
    });
    team.ForEach(count, [&](int64_t c) {
      const int64_t g = grids == 1 ? 0 : c;
      channels[c] = {ActivationOf(args.epilogue, c),
                     AffineGrid<R>(args.scale[g], args.zero_point[g], args.format)};
    });
    if (observes && !observes_first) {
      team.Sweep(SnapPass<true>{{}, args.format.half_up}, channels, extremes);
      team.ForEach(grids, [&](int64_t g) { after(g).Store(args.new_bounds, grids, g); });
    } else {
      team.Sweep(SnapPass<false>{{}, args.format.half_up}, channels);
    }
  });
}

template <class Device, class R>
void GridGrad(Device& device, const SnapGradArgs<R>& args) {
  auto* channels = device.template Allocate<SnapChannel<R>>(args.tensors.layout.channels);
  const Totals sums = AllocateTotals(device, args.grids);
  device.template Run<R>(args.tensors, [=] QDQ_DEVICE(typename Device::Team& team) {
    team.ForEach(args.tensors.layout.channels, [&](int64_t c) {
      const int64_t g = args.grids == 1 ? 0 : c;
      channels[c] = {ActivationOf(args.epilogue, c),
                     AffineGrid(args.scale[g], args.zero_point[g], args.format)};
    });
    team.Sweep(GridGradPass{{}, args.format.half_up}, channels, sums);
    team.ForEach(args.grids, [&](int64_t g) {
      args.d_scale[g] = static_cast<R>(sums.values[g].first);
      args.d_zero_point[g] = static_cast<R>(sums.values[g].second);
    });
  });
}

template <class Device, class R>
void Kernels<Device, R>::SnapGrad(Device& device, const SnapGradArgs<R>& args) {
  if (args.d_scale) GridGrad(device, args);  // First, since dx may overwrite dy.

  const int64_t count = args.tensors.layout.channels, to_sum = args.d_offset ? count : 0;
  const double weight = 1.0 / scalar::AtLeast<int64_t>(args.tensors.layout.outer, 1);
  auto* channels = device.template Allocate<GradChannel<R>>(count);
  auto* corrected = device.template Allocate<BatchNormGradPass::Channel<R>>(to_sum);
  const Totals sums = AllocateTotals(device, to_sum);
  device.template Run<R>(args.tensors, [=] QDQ_DEVICE(Team& team) {
    const Epilogue<R>& epilogue = args.epilogue;
    team.ForEach(count, [&](int64_t c) {
      const int64_t g = args.grids == 1 ? 0 : c;
      channels[c] = {ActivationOf(epilogue, c),
                     AffineGrid(args.masked ? args.scale[g] : 0, args.zero_point[g], args.format),
                     epilogue.mean ? epilogue.mean[c] : 0};
    });
    if (!args.d_offset) return team.Sweep(SnapGradPass<kWrites, Reduction::kNone>{}, channels);

    const bool live = epilogue.live && *epilogue.live != 0;
    if (live) {
      team.Sweep(SnapGradPass<kReadOnly, Reduction::kSums>{}, channels, sums);
    } else {
      team.Sweep(SnapGradPass<kWrites, Reduction::kSums>{}, channels, sums);
    }
    team.ForEach(count, [&](int64_t c) {
      const double plain = sums.values[c].first, centered = sums.values[c].second;
      args.d_offset[c] = static_cast<R>(plain);
      if (args.d_gain) args.d_gain[c] = static_cast<R>(centered + channels[c].mean * plain);
      if (!live) return;
      corrected[c] = {channels[c], static_cast<R>(plain * weight),
                      static_cast<R>(centered * weight * epilogue.inverse_variance[c])};
    });
    if (live) team.Sweep(BatchNormGradPass{}, corrected);
  });
}

template <class Device, class R>
void Kernels<Device, R>::FiniteBounds(Device& device, const Tensors& tensors, float* bounds) {
  const int64_t count = tensors.layout.channels;
  auto* activations = device.template Allocate<Activation<R>>(count);
  const Totals extremes = AllocateTotals(device, count);
  device.template Run<R>(tensors, [=] QDQ_DEVICE(Team& team) {
    FindExtremes(team, count, Epilogue<R>{}, activations, extremes);
    team.ForEach(count,
                 [&](int64_t c) { FromExtremes(extremes.values[c]).Store(bounds, count, c); });
  });
}

// Computes the mean and the variance in one pass. It sums deviations from a value near the mean, so
// that the variance is not the small difference of two large numbers. The mean of a few spread-out
// rows is near enough.
template <class Device, class R>
void Kernels<Device, R>::ChannelMoments(Device& device, const Tensors& tensors, const float* live,
                                        R* mean, R* variance) {
  const int64_t rows = tensors.layout.outer, count = tensors.layout.channels;
  auto* channels = device.template Allocate<MomentsPass::Channel<R>>(count);
  const Totals sums = AllocateTotals(device, count);
  device.template Run<R>(tensors, [=] QDQ_DEVICE(Team& team) {
    if (*live == 0 || rows == 0) {
      return team.ForEach(count, [&](int64_t c) { mean[c] = variance[c] = 0; });
    }
    team.ForEach(count, [&](int64_t c) {
      R shift = 0;
      for (int64_t eighths = 1; eighths < 8; eighths += 2) {
        shift += scalar::Read<R>(tensors.storage, tensors.x, rows * eighths / 8 * count + c) / 4;
      }
      channels[c] = {shift};
    });
    team.Sweep(MomentsPass{}, channels, sums);
    team.ForEach(count, [&](int64_t c) {
      const double error = sums.values[c].first / rows;
      mean[c] = static_cast<R>(channels[c].shift + error);
      variance[c] =
          static_cast<R>(scalar::AtLeast(sums.values[c].second / rows - error * error, 0.0));
    });
  });
}

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_KERNELS_INL_H_
