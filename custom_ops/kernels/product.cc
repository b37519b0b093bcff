// Highway compiles this file once per instruction set.

#include "kernels/product.h"

#include <algorithm>
#include <type_traits>

#define QDQ_MULTIPLIES_BYTES
#include "kernels/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/product.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// The types in which the two sides are multiplied. VNNI takes only unsigned bytes on the left. A
// test defines QDQ_AS_IF_VNNI, for which Highway emulates that instruction.
#if defined(QDQ_AS_IF_VNNI) || (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3_DL)
using Left = uint8_t;
using Right = int8_t;
#elif HWY_TARGET == HWY_NEON_BF16 || defined(__ARM_FEATURE_DOTPROD)
using Left = int8_t;
using Right = int8_t;
#else
using Left = int16_t;
using Right = int16_t;
#endif

using Words = hn::ScalableTag<int32_t>;
using Floats = hn::Rebind<float, Words>;
using Doubles = hn::ScalableTag<double>;
constexpr int64_t kLanes = hn::MaxLanes(Words());
// One 32-bit word holds this many codes, which follow one another along the depth.
constexpr int64_t kGroup = 4 / sizeof(Right);
constexpr int kLeftShift = std::is_unsigned_v<Left> ? 128 : 0;

// A tile of sums stays in registers. One thread takes a block of tiles at a time.
constexpr int64_t kTileRows = 4, kTileColumns = 2 * kLanes;
constexpr int64_t kBlockRows = 32, kBlockColumns = 512;
// Packing reads this many columns of each row at a time, which are whole lines of the cache.
constexpr int64_t kStripColumns = 128;
// The most groups whose byte products can be summed without overflowing 32 bits.
constexpr int64_t kLongestRun = (1 << 16) / kGroup;

// A packed matrix is a run of panels, each with the columns of one tile.
struct alignas(64) Panel {
  double sums[kTileColumns];  // The sum of `code - zero_point` in each column.
  double scales[kTileColumns];
  double offset;  // Added to a stored code, this gives `code - zero_point`.
  // The words follow this header in memory, as [plane, group, column].
  const int32_t* words() const { return reinterpret_cast<const int32_t*>(this + 1); }
  int32_t* words() { return reinterpret_cast<int32_t*>(this + 1); }
};

int64_t PanelBytes(const Packed& layout) {
  const int64_t words = layout.planes * CeilDiv(layout.depth, kGroup) * kTileColumns;
  return sizeof(Panel) + RoundUp(4 * words, alignof(Panel));
}

int64_t BytesPerColumn(const Packed& layout) {
  const int64_t bytes = CeilDiv(layout.columns, kTileColumns) * PanelBytes(layout);
  return RoundUp(CeilDiv(bytes, std::max<int64_t>(layout.columns, 1)), 64);
}

// Turns reals into codes. A 16-bit code is stored as `256 * high + low + 128`.
class Coder {
 public:
  explicit Coder(const Coding& coding)
      : zero_point_(coding.zero_point), is_wide_(coding.planes > 1) {}

  // Added to a stored code, this gives `code - zero_point`.
  double offset() const { return (is_wide_ ? 128 : 0) - double{zero_point_}; }

  // Returns one plane of the codes. A lane of `nans` becomes NaN if that lane's input is not
  // finite.
  HWY_INLINE hn::Vec<Words> Code(hn::Vec<Floats> reals, hn::Vec<Floats> scales, int plane,
                                 hn::Vec<Floats>& nans) const {
    const Floats f;
    const auto exact = Add(Div(reals, scales), hn::Set(f, zero_point_));
    nans = Add(nans, Sub(exact, exact));
    const float limit = is_wide_ ? 32768 : 128;
    const auto codes = NearestInt(Clamp(exact, hn::Set(f, -limit), hn::Set(f, limit - 1)));
    if (!is_wide_) return codes;
    if (plane == 1) return hn::ShiftRight<8>(codes);
    return Sub(And(codes, hn::Set(Words(), 255)), hn::Set(Words(), 128));
  }

 private:
  float zero_point_;
  bool is_wide_;
};

// Packs the panels of one strip of columns, which starts at `first`.
void PackStrip(const float* matrix, int64_t first, const Coding& coding, const Packed layout,
               int8_t* out) {
  const Words w;
  const Floats f;
  const Coder coder(coding);
  const int64_t width = std::min(kStripColumns, layout.columns - first);
  const int64_t groups = CeilDiv(layout.depth, kGroup), padded = RoundUp(width, kTileColumns);
  const int64_t panel_bytes = PanelBytes(layout);
  const auto panel_of = [&](int64_t c) -> Panel& {
    return *reinterpret_cast<Panel*>(out + (first + c) / kTileColumns * panel_bytes);
  };
  float scales[kStripColumns], nans[kStripColumns] = {};
  for (int64_t c = 0; c < padded; ++c) {
    scales[c] = coding.scales[coding.has_scale_per_column && c < width ? first + c : 0];
    panel_of(c).scales[c % kTileColumns] = scales[c];
    panel_of(c).sums[c % kTileColumns] = layout.depth * coder.offset();
    panel_of(c).offset = coder.offset();
  }

  int32_t sums[kStripColumns];
  const auto pack_group = [&](int plane, int64_t group, int64_t rows, int64_t c,
                              auto load) HWY_ATTR {
    auto word = hn::Zero(w), sum = hn::LoadU(w, sums + c);
    auto nan = hn::LoadU(f, nans + c);
    for (int64_t k = 0; k < rows; ++k) {
      const auto reals = load(matrix + (group * kGroup + k) * layout.columns + first);
      const auto codes = coder.Code(reals, hn::LoadU(f, scales + c), plane, nan);
      word =
          Or(word, ShiftLeftSame(And(codes, hn::Set(w, (1 << 32 / kGroup) - 1)), k * 32 / kGroup));
      sum = Add(sum, codes);
    }
    hn::StoreU(word, w,
               panel_of(c).words() + (plane * groups + group) * kTileColumns + c % kTileColumns);
    hn::StoreU(sum, w, sums + c);
    hn::StoreU(nan, f, nans + c);
  };
  for (int plane = 0; plane < layout.planes; ++plane) {
    for (int64_t run = 0; run < groups; run += kLongestRun) {
      std::fill_n(sums, padded, 0);
      for (int64_t group = run; group < std::min(run + kLongestRun, groups); ++group) {
        const int64_t rows = std::min(kGroup, layout.depth - group * kGroup);
        int64_t c = 0;
        for (; rows == kGroup && c + kLanes <= width; c += kLanes) {
          pack_group(plane, group, kGroup, c,
                     [&](const float* row) HWY_ATTR { return hn::LoadU(f, row + c); });
        }
        for (; c < padded; c += kLanes) {
          const int64_t start = std::min(c, width);
          pack_group(plane, group, rows, c, [&](const float* row) HWY_ATTR {
            return hn::LoadN(f, row + start, width - start);
          });
        }
      }
      for (int64_t c = 0; c < padded; ++c) {
        panel_of(c).sums[c % kTileColumns] += sums[c] * (plane ? 256.0 : 1.0) + nans[c];
      }
    }
  }
}

void PackAll(CpuDevice& device, const float* matrices, int64_t count, const Coding& coding,
             const Packed& layout, int8_t* out) {
  const int64_t strips = CeilDiv(layout.columns, kStripColumns);
  const int64_t size = layout.depth * layout.columns,
                bytes = layout.columns * BytesPerColumn(layout);
  device.Share(count * strips, count * size, [&](int64_t begin, int64_t end) HWY_ATTR {
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t matrix = unit / strips, first = unit % strips * kStripColumns;
      PackStrip(matrices + matrix * size, first, coding, layout, out + matrix * bytes);
    }
  });
}

// Writes one plane of a row's codes, and returns their sum.
double CodeRow(const float* reals, int64_t depth, const Coding& coding, int plane, Left* out) {
  const Words w;
  const Floats f;
  const hn::Rebind<Left, Words> narrow;
  const auto scale = hn::Set(f, *coding.scales);
  const Coder coder(coding);
  auto nans = hn::Zero(f);
  double total = 0;
  for (int64_t run = 0; run < depth; run += kLongestRun) {
    auto sums = hn::Zero(w);
    const auto code = [&](auto values) HWY_ATTR {
      return Add(coder.Code(values, scale, plane, nans), hn::Set(w, kLeftShift));
    };
    const auto store = [&](auto codes, int64_t at) HWY_ATTR {
      hn::StoreU(hn::DemoteTo(narrow, codes), narrow, out + at);
      sums = Add(sums, codes);
    };
    const int64_t end = std::min(run + kLongestRun, depth);
    int64_t i = run;
    for (; i + kLanes <= end; i += kLanes) store(code(hn::LoadU(f, reals + i)), i);
    if (i < end) {
      store(IfThenElseZero(hn::FirstN(w, end - i), code(hn::LoadN(f, reals + i, end - i))), i);
    }
    total += hn::ReduceSum(w, sums);
  }
  return total + hn::ReduceSum(f, nans);
}

// One vector of sums. NEON's widening instruction keeps them in two halves.
struct Sums {
  hn::Vec<Words> first, second;

  HWY_INLINE Sums() : first(hn::Zero(Words())), second(first) {}

  template <class L = Left, class R = Right>
  HWY_INLINE void Add(hn::Vec<Words> left, hn::Vec<Words> right) {
    const auto a = BitCast(hn::Repartition<L, Words>(), left);
    const auto b = BitCast(hn::Repartition<R, Words>(), right);
    if constexpr (sizeof(L) == 1) {
      first = SumOfMulQuadAccumulate(Words(), a, b, first);
    } else {
      first = ReorderWidenMulAccumulate(Words(), a, b, first, second);
    }
  }

  HWY_INLINE hn::Vec<Words> Total() const {
    return kGroup == 4 ? first : RearrangeToOddPlusEven(first, second);
  }
};

HWY_NOINLINE void MultiplyTile(const Left* left, int64_t left_stride, const int32_t* right,
                               int64_t groups, int32_t (&out)[kTileRows][kTileColumns]) {
  const Words w;
  Sums sums[kTileRows][2];
  for (int64_t group = 0; group < groups; ++group, left += kGroup, right += kTileColumns) {
    const auto low = hn::LoadU(w, right), high = hn::LoadU(w, right + kLanes);
    HWY_UNROLL(kTileRows)
    for (int64_t row = 0; row < kTileRows; ++row) {
      int32_t word;
      hwy::CopyBytes<4>(left + row * left_stride, &word);
      sums[row][0].Add(hn::Set(w, word), low);
      sums[row][1].Add(hn::Set(w, word), high);
    }
  }
  HWY_UNROLL(kTileRows)
  for (int64_t row = 0; row < kTileRows; ++row) {
    hn::StoreU(sums[row][0].Total(), w, out[row]);
    hn::StoreU(sums[row][1].Total(), w, out[row] + kLanes);
  }
}

HWY_INLINE void StoreAs(hn::Vec<Doubles> x, double* out) { hn::StoreU(x, Doubles(), out); }
HWY_INLINE void StoreAs(hn::Vec<Doubles> x, float* out) {
  const hn::Rebind<float, Doubles> f;
  hn::StoreU(hn::DemoteTo(f, x), f, out);
}

// Some rows of a left matrix, as codes.
class LeftBlock {
 public:
  explicit LeftBlock(const ProductJob& job)
      : job_(job),
        offset_(Coder(job.left_coding).offset() -
                kLeftShift * (job.left_coding.planes > 1 ? 257 : 1)),
        stride_(RoundUp(job.layout.depth, kLanes) + 64),  // The gap avoids conflicts in the cache.
        codes_(job.left_coding.planes * kBlockRows * stride_),
        buffer_(job.layout.depth) {}

  void Read(int64_t matrix, int64_t first_row, int64_t rows) {
    for (int64_t row = 0; row < RoundUp(rows, kTileRows); ++row) {
      const float* reals = job_.left(matrix, first_row + std::min(row, rows - 1), buffer_.get());
      sums_[row] = 0;
      for (int plane = 0; plane < job_.left_coding.planes; ++plane) {
        const double sum =
            CodeRow(reals, job_.layout.depth, job_.left_coding, plane, At(plane, row));
        sums_[row] += sum * (plane ? 256 : 1);
      }
    }
  }

  // With stored codes a and b, and their offsets p and q, each sum is
  // sum((a + p) * (b + q)) = sum(a * b) + q * sum(a) + p * sum(b + q).
  template <class T>
  HWY_INLINE void Multiply(int64_t first_row, const Panel& panel, T* out,
                           int64_t out_stride) const {
    const Doubles d;
    const int64_t groups = CeilDiv(job_.layout.depth, kGroup), runs = CeilDiv(groups, kLongestRun);
    const int planes = job_.left_coding.planes, other_planes = job_.layout.planes;
    const auto offset = hn::Set(d, offset_), scale = hn::Set(d, *job_.left_coding.scales);
    const bool dequantizes = job_.dequantizes;
    double totals[kTileRows][kTileColumns];
    const auto add_part = [&](int own, int other, int64_t run, bool is_first,
                              bool is_last) HWY_ATTR {
      int32_t part[kTileRows][kTileColumns];
      const int32_t* words = panel.words() + (other * groups + run) * kTileColumns;
      const int64_t length = std::min(kLongestRun, groups - run);
      MultiplyTile(At(own, first_row) + run * kGroup, stride_, words, length, part);
      const auto weight = hn::Set(d, 1 << 8 * (own + other));
      for (int64_t row = 0; row < kTileRows; ++row) {
        const auto row_term = hn::Set(d, panel.offset * sums_[first_row + row]);
        HWY_UNROLL(4)
        for (int64_t c = 0; c < kTileColumns; c += kLanes / 2) {
          const auto before = is_first ? MulAdd(offset, hn::LoadU(d, panel.sums + c), row_term)
                                       : hn::LoadU(d, &totals[row][c]);
          const auto sums = hn::LoadU(hn::Rebind<int32_t, Doubles>(), &part[row][c]);
          auto total = MulAdd(hn::PromoteTo(d, sums), weight, before);
          if (is_last && dequantizes)
            total = Mul(total, Mul(scale, hn::LoadU(d, panel.scales + c)));
          is_last ? StoreAs(total, out + row * out_stride + c) : StoreAs(total, &totals[row][c]);
        }
      }
    };
    const int64_t parts = planes * other_planes * runs;
    if (parts <= 1) return add_part(0, 0, 0, true, true);
    for (int64_t n = 0; n < parts; ++n) {
      const int64_t run = n / planes / other_planes * kLongestRun;
      add_part(n % planes, n / planes % other_planes, run, n == 0, n == parts - 1);
    }
  }

 private:
  Left* At(int plane, int64_t row) const {
    return codes_.get() + (plane * kBlockRows + row) * stride_;
  }

  const ProductJob& job_;
  const double offset_;
  const int64_t stride_;
  const Scratch<Left> codes_;
  const Scratch<float> buffer_;
  double sums_[kBlockRows];
};

template <class T>
void MultiplyBlock(const ProductJob& job, LeftBlock& left, int64_t matrix, int64_t first_row,
                   int64_t first_column) {
  const int64_t columns = job.layout.columns, rows = std::min(kBlockRows, job.rows - first_row);
  const int8_t* right = job.right(matrix);
  T* out = static_cast<T*>(job.out) + (matrix * job.rows + first_row) * columns;
  left.Read(matrix, first_row, rows);
  const int64_t end = std::min(first_column + kBlockColumns, columns);
  for (int64_t column = first_column; column < end; column += kTileColumns) {
    const auto& panel =
        *reinterpret_cast<const Panel*>(right + column / kTileColumns * PanelBytes(job.layout));
    const int64_t width = std::min(kTileColumns, columns - column);
    for (int64_t row = 0; row < rows; row += kTileRows) {
      T *corner = out + row * columns + column, tile[kTileRows][kTileColumns];
      const int64_t height = std::min(kTileRows, rows - row);
      const bool is_whole = height == kTileRows && width == kTileColumns;
      left.Multiply(row, panel, is_whole ? corner : &tile[0][0], is_whole ? columns : kTileColumns);
      for (int64_t r = 0; r < height && !is_whole; ++r)
        std::copy_n(tile[r], width, corner + r * columns);
    }
  }
}

void MultiplyAll(CpuDevice& device, const ProductJob& job) {
  const int64_t down = CeilDiv(job.rows, kBlockRows);
  const int64_t across = CeilDiv(job.layout.columns, kBlockColumns);
  const int64_t effort = job.count * job.rows * job.layout.columns * (job.layout.depth / 16 + 1);
  device.Share(job.count * down * across, effort, [&](int64_t begin, int64_t end) HWY_ATTR {
    LeftBlock left(job);
    for (int64_t unit = begin; unit < end; ++unit) {
      const int64_t matrix = unit / across / down, row = unit / across % down * kBlockRows;
      const auto multiply = job.is_double ? MultiplyBlock<double> : MultiplyBlock<float>;
      multiply(job, left, matrix, row, unit % across * kBlockColumns);
    }
  });
}

}  // namespace
}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {
namespace {

HWY_EXPORT(BytesPerColumn);
HWY_EXPORT(PackAll);
HWY_EXPORT(MultiplyAll);

}  // namespace

int64_t Packed::BytesPerColumn() const { return HWY_DYNAMIC_DISPATCH(BytesPerColumn)(*this); }

void Pack(CpuDevice& device, const float* matrices, int64_t count, const Coding& coding,
          const Packed& layout, int8_t* out) {
  HWY_DYNAMIC_DISPATCH(PackAll)(device, matrices, count, coding, layout, out);
}

void Multiply(CpuDevice& device, const ProductJob& job) {
  HWY_DYNAMIC_DISPATCH(MultiplyAll)(device, job);
}

}  // namespace qdq
#endif  // HWY_ONCE
