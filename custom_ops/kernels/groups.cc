// Each group of rows is a small tensor with a range per column, which stays in the cache for all of
// its passes. So this file does only the work per range, and cpu_loops.cc does the work per
// element.

#include "kernels/groups.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "kernels/cpu_loops.h"
#include "kernels/grid.h"

namespace qdq {
namespace {

// Returns the nearest scale that both float16 and bfloat16 can represent.
float Storable(float scale) {
  constexpr float kFinest = 0x1p-24f, kCoarsest = 65280.f;
  uint32_t bits;
  std::memcpy(&bits, &scale, sizeof bits);
  bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;  // To 8 bits, with ties to even.
  float rounded;
  std::memcpy(&rounded, &bits, sizeof bits);
  if (scale < 0x1p-17f) rounded = scalar::Round(scale / kFinest) * kFinest;
  return std::clamp(rounded, kFinest, kCoarsest);
}

// One thread's constants for the columns of the current group, laid out as a GradChannel.
class GroupSweeper {
 public:
  explicit GroupSweeper(const GroupsArgs& args)
      : args_(args), padded_(RoundUp(args.columns, kMaxLanes)) {
    // An activation that does nothing, a grid, and a mean.
    for (float constant : {1.f, 0.f, kNaN<float>, kNaN<float>, 0.f, 0.f, 0.f, 0.f}) {
      table_.insert(table_.end(), padded_, constant);
    }
    totals_.resize(2 * padded_);
  }

  // Sets a column's grid from its bounds. Returns the grid before Storable has rounded its scale.
  ScaleAndZeroPoint SetGrid(int64_t column, Bounds bounds) {
    const ScaleAndZeroPoint grid = Cover(bounds, args_.format);
    float* const entry = &table_[kScaleLine * padded_ + column];
    entry[0] = args_.enabled ? Storable(grid.scale) : 0;
    entry[padded_] = args_.format.quant_min - grid.zero_point;
    entry[2 * padded_] = args_.format.quant_max - grid.zero_point;
    return grid;
  }

  template <class P>
  void Sweep(P pass, int64_t group, const float* dy, float* out) {
    const int64_t top = group * args_.group_size, at = top * args_.columns;
    const int64_t rows = std::min(args_.group_size, args_.rows - top);
    const Tensors tensors{{rows, args_.columns, 1},
                          Storage::kReal,
                          args_.x + at,
                          dy ? dy + at : nullptr,
                          out ? out + at : nullptr};
    RunUnits(RowsJob<P, float>{pass, tensors, args_.columns, padded_, rows, table_.data(),
                               totals_.data()},
             0, 1);
  }

  float scale(int64_t column) const { return table_[kScaleLine * padded_ + column]; }
  Pair<double> totals(int64_t column) const { return {totals_[column], totals_[padded_ + column]}; }

 private:
  static constexpr int64_t kScaleLine = kConstants<ObservePass>;

  const GroupsArgs& args_;
  const int64_t padded_;
  std::vector<float> table_, totals_;
};

// Returns the gradient of the bounds, given the gradients `d` of Cover's scale and zero point.
Bounds ThroughCover(Bounds bounds, ScaleAndZeroPoint grid, Pair<double> d, const IntType& format) {
  const float quant_min = format.quant_min, quant_max = format.quant_max;
  const float d_scale = d.first, d_zero_point = d.second;
  if (format.symmetric) {
    const bool is_by_low = quant_min < 0 && bounds.low / quant_min >= bounds.high / quant_max;
    return is_by_low ? Bounds{d_scale / quant_min, 0} : Bounds{0, d_scale / quant_max};
  }
  const float by_low = d_zero_point / grid.scale;
  const float by_width = (d_scale + by_low * (bounds.low / grid.scale)) / (quant_max - quant_min);
  return {-by_width - by_low, by_width};
}

}  // namespace

void QuantizeGroups(CpuDevice& device, const GroupsArgs& args, float* y, float* bounds_in_use,
                    float* scale, float* zero_point) {
  const int64_t count = args.groups() * args.columns;
  device.Share(args.groups(), args.rows * args.columns, [&](int64_t begin, int64_t end) {
    GroupSweeper sweeper(args);
    for (int64_t group = begin; group < end; ++group) {
      bool has_observed = false;
      for (int64_t column = 0, i = group * args.columns; column < args.columns; ++column, ++i) {
        Bounds bounds = Bounds::Load(args.bounds, count, i);
        if (bounds.blank()) {
          if (!std::exchange(has_observed, true)) {
            sweeper.Sweep(ObservePass{}, group, nullptr, nullptr);
          }
          bounds = FromExtremes(sweeper.totals(column));
        }
        bounds.Store(bounds_in_use, count, i);
        zero_point[i] = sweeper.SetGrid(column, bounds).zero_point;
        scale[i] = sweeper.scale(column);
      }
      sweeper.Sweep(SnapPass<false>{{}, args.format.half_up}, group, nullptr, y);
    }
  });
}

void QuantizeGroupsGrad(CpuDevice& device, const GroupsArgs& args, const float* bounds_in_use,
                        const float* dy, float* dx, float* d_bounds) {
  const int64_t count = args.groups() * args.columns;
  device.Share(args.groups(), args.rows * args.columns, [&](int64_t begin, int64_t end) {
    GroupSweeper sweeper(args);
    std::vector<ScaleAndZeroPoint> grids(args.columns);
    for (int64_t group = begin; group < end; ++group) {
      const int64_t first = group * args.columns;
      for (int64_t column = 0; column < args.columns; ++column) {
        grids[column] = sweeper.SetGrid(column, Bounds::Load(bounds_in_use, count, first + column));
      }
      sweeper.Sweep(GridGradPass{{}, args.format.half_up}, group, dy, nullptr);
      for (int64_t column = 0; column < args.columns; ++column) {
        const Bounds given = Bounds::Load(args.bounds, count, first + column);
        const Bounds gradient =
            given.blank() ? Bounds{0, 0}
                          : ThroughCover(given, grids[column], sweeper.totals(column), args.format);
        gradient.Store(d_bounds, count, first + column);
      }
      sweeper.Sweep(SnapGradPass<kWrites, Reduction::kNone>{}, group, dy, dx);
    }
  });
}

}  // namespace qdq
