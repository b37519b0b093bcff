// Highway compiles this file once per instruction set.

#include "kernels/float_product.h"

#include <algorithm>

#include "kernels/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/float_product.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

constexpr hn::ScalableTag<float> d;
constexpr int64_t kLanes = hn::MaxLanes(d), kTileRows = 4, kTileColumns = 2 * kLanes;
constexpr int64_t kBlockRows = 256;

// Copies `width` columns of `b` into a row-major panel, and fills its other columns with zeros.
void CopyPanel(const Matrix b, int64_t first, int64_t width, float* HWY_RESTRICT panel) {
  for (int64_t k = 0; k < b.rows; ++k, panel += kTileColumns) {
    const float* HWY_RESTRICT row = b.values + k * b.row_stride + first * b.column_stride;
    if (width < kTileColumns) {
      for (int64_t c = 0; c < kTileColumns; ++c)
        panel[c] = c < width ? row[c * b.column_stride] : 0;
    } else if (b.column_stride == 1) {
      hwy::CopyBytes<kTileColumns * sizeof(float)>(row, panel);
    } else {
      for (int64_t c = 0; c < kTileColumns; ++c) panel[c] = row[c * b.column_stride];
    }
  }
}

// Multiplies `a` by one panel. If the last tile has too few rows, it repeats the last row.
void MultiplyPanel(const Matrix a, const float* panel, int64_t width, float* out,
                   int64_t row_stride, int64_t column_stride) {
  for (int64_t first = 0; first < a.rows; first += kTileRows) {
    hn::Vec<decltype(d)> sums[kTileRows][2];
    int64_t rows[kTileRows];
    HWY_UNROLL(kTileRows)
    for (int64_t r = 0; r < kTileRows; ++r) {
      sums[r][0] = sums[r][1] = hn::Zero(d);
      rows[r] = std::min(first + r, a.rows - 1);
    }
    for (int64_t k = 0; k < a.columns; ++k) {
      const float* line = panel + k * kTileColumns;
      const auto low = hn::Load(d, line), high = hn::Load(d, line + kLanes);
      HWY_UNROLL(kTileRows)
      for (int64_t r = 0; r < kTileRows; ++r) {
        const auto factor = hn::Set(d, a.values[rows[r] * a.row_stride + k * a.column_stride]);
        sums[r][0] = MulAdd(factor, low, sums[r][0]);
        sums[r][1] = MulAdd(factor, high, sums[r][1]);
      }
    }
    HWY_UNROLL(kTileRows)
    for (int64_t r = 0; r < kTileRows; ++r) {
      float line[kTileColumns];
      float* row = out + rows[r] * row_stride;
      float* to = width == kTileColumns && column_stride == 1 ? row : line;
      hn::StoreU(sums[r][0], d, to);
      hn::StoreU(sums[r][1], d, to + kLanes);
      for (int64_t c = 0; c < width && to == line; ++c) row[c * column_stride] = line[c];
    }
  }
}

void MultiplyByPanels(CpuDevice& device, const Matrix& left, const Matrix& right, float* out) {
  // A transposed side is slow to copy. If it is the larger one, the two sides change places.
  const bool flips = right.column_stride != 1 && left.rows < right.columns;
  const Matrix a = flips ? right.Transposed() : left, b = flips ? left.Transposed() : right;
  const int64_t row_stride = flips ? 1 : b.columns, column_stride = flips ? a.rows : 1;
  const int64_t panels = CeilDiv(b.columns, kTileColumns),
                effort = a.rows * a.columns * b.columns / 32;
  device.Share(
      CeilDiv(a.rows, kBlockRows) * panels, effort, [&](int64_t begin, int64_t end) HWY_ATTR {
        const Scratch<float> panel(b.rows * kTileColumns);
        for (int64_t unit = begin; unit < end; ++unit) {
          const int64_t row = unit / panels * kBlockRows, column = unit % panels * kTileColumns;
          const int64_t width = std::min(kTileColumns, b.columns - column);
          Matrix block = a;
          block.values += row * a.row_stride;
          block.rows = std::min(kBlockRows, a.rows - row);
          CopyPanel(b, column, width, panel.get());
          float* corner = out + row * row_stride + column * column_stride;
          MultiplyPanel(block, panel.get(), width, corner, row_stride, column_stride);
        }
      });
}

}  // namespace
}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {

HWY_EXPORT(MultiplyByPanels);
void MultiplyFloats(CpuDevice& device, const Matrix& a, const Matrix& b, float* out) {
  HWY_DYNAMIC_DISPATCH(MultiplyByPanels)(device, a, b, out);
}

}  // namespace qdq
#endif  // HWY_ONCE
