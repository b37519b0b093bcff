// Highway compiles this file once per instruction set. The integers are held in doubles, since
// few instruction sets can multiply and shift 64-bit lanes.

#include "kernels/rescale.h"

#include <algorithm>
#include <type_traits>

#include "kernels/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/rescale.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using Floats = hn::Rebind<float, Doubles>;
using Wide = hn::Vec<Doubles>;

// floor(sum * multiplier + 1/2). The product has up to 62 bits, so it is taken in two parts.
HWY_INLINE Wide RoundedProduct(Wide sum, Wide multiplier) {
  const Doubles d;
  const Wide up = hn::Set(d, 0x1p16), down = hn::Set(d, 0x1p-16);
  const Wide coarse = Mul(Floor(Mul(multiplier, up)), down);
  const Wide fine = Add(Mul(sum, Sub(multiplier, coarse)), hn::Set(d, 0.5));
  return Floor(Add(Mul(sum, coarse), Mul(Floor(Mul(fine, up)), down)));
}

template <Rounding kRounding>
HWY_INLINE Wide RescaleVector(Wide sum, Wide multiplier, Wide shift) {
  const Doubles d;
  if constexpr (kRounding == Rounding::kFloat) {
    const Floats f;
    return hn::PromoteTo(d, Round(Mul(hn::DemoteTo(f, sum), hn::DemoteTo(f, multiplier))));
  }
  const Wide shifted = Mul(RoundedProduct(sum, multiplier), shift), half = hn::Set(d, 0.5);
  if constexpr (kRounding == Rounding::kTwiceUp) return Floor(Add(shifted, half));
  return CopySign(Floor(Add(Abs(shifted), half)), shifted);
}

template <Rounding kRounding, bool kIsWhole, class T>
HWY_INLINE void RescaleLanes(const RescaleJob& job, const T* x, T* out, int64_t at, size_t count) {
  const Doubles d;
  const auto load = [&](auto tag, const auto* from) HWY_ATTR {
    return kIsWhole ? hn::LoadU(tag, from + at) : hn::LoadN(tag, from + at, count);
  };
  const auto store = [&](auto tag, auto values) HWY_ATTR {
    kIsWhole ? hn::StoreU(values, tag, out + at) : hn::StoreN(values, tag, out + at, count);
  };
  Wide y;
  if constexpr (std::is_same_v<T, float>) {
    y = hn::PromoteTo(d, load(Floats(), x));
  } else {
    y = load(d, x);
  }
  y = Add(y, load(d, job.offset));
  y = RescaleVector<kRounding>(y, load(d, job.multiplier), load(d, job.shift));
  // Written so that NaN stays NaN.
  const Wide low = hn::Set(d, job.low), high = hn::Set(d, job.high);
  y = Mul(IfThenElse(Lt(y, low), low, IfThenElse(Gt(y, high), high, y)), hn::Set(d, job.unit));
  if constexpr (std::is_same_v<T, float>) {
    store(Floats(), hn::DemoteTo(Floats(), y));
  } else {
    store(d, y);
  }
}

// The job is taken by value: vector stores may alias anything, and would force reloads.
template <Rounding kRounding, class T>
void RescaleRows(const RescaleJob job, const T* x, T* out, int64_t size) {
  const int64_t lanes = hn::Lanes(Doubles());
  for (int64_t row = 0; row < size; row += job.width) {
    const int64_t columns = std::min(job.width, size - row);
    int64_t i = 0;
    for (; i + lanes <= columns; i += lanes) {
      RescaleLanes<kRounding, true>(job, x + row, out + row, i, lanes);
    }
    if (i < columns) RescaleLanes<kRounding, false>(job, x + row, out + row, i, columns - i);
  }
}

template <class T>
void RescaleAny(const RescaleJob& job, const T* x, T* out, int64_t size) {
  switch (job.rounding) {
    case Rounding::kFloat:
      return RescaleRows<Rounding::kFloat>(job, x, out, size);
    case Rounding::kTwiceAway:
      return RescaleRows<Rounding::kTwiceAway>(job, x, out, size);
    case Rounding::kTwiceUp:
      return RescaleRows<Rounding::kTwiceUp>(job, x, out, size);
  }
}

}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {

void Rescale(const RescaleJob& job, const float* x, float* out, int64_t size) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(RescaleAny<float>)(job, x, out, size);
}

void Rescale(const RescaleJob& job, const double* x, double* out, int64_t size) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(RescaleAny<double>)(job, x, out, size);
}

}  // namespace qdq
#endif  // HWY_ONCE
