// Highway compiles this file once per instruction set.

#include "kernels/instructions.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/instruction_sets.h"
#include "kernels/types.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/instructions.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

using Doubles = hn::ScalableTag<double>;
using Floats = hn::Rebind<float, Doubles>;
using V = hn::Vec<Doubles>;
constexpr Doubles d;
constexpr int64_t kLanes = hn::MaxLanes(d);

#include "kernels/limits-inl.h"

HWY_INLINE V All(double value) { return hn::Set(d, value); }
HWY_INLINE V OneIf(hn::Mask<Doubles> mask) { return IfThenElseZero(mask, All(1)); }

HWY_INLINE V Sum(V a, V b) { return Add(a, b); }
HWY_INLINE V Difference(V a, V b) { return Sub(a, b); }
HWY_INLINE V Product(V a, V b) { return Mul(a, b); }
HWY_INLINE V ProductNoNan(V a, V b) { return IfThenZeroElse(Eq(b, All(0)), Mul(a, b)); }
HWY_INLINE V Quotient(V a, V b) { return Div(a, b); }
HWY_INLINE V QuotientNoNan(V a, V b) { return IfThenZeroElse(Eq(b, All(0)), Div(a, b)); }
HWY_INLINE V Negative(V x) { return Neg(x); }
HWY_INLINE V Magnitude(V x) { return Abs(x); }
HWY_INLINE V Sign(V x) { return IfThenElse(Gt(Abs(x), All(0)), CopySign(All(1), x), Abs(x)); }
HWY_INLINE V Binade(V x) { return And(x, All(kInfinity<double>)); }

// In these three functions, NaN stays NaN.
HWY_INLINE V Minimum(V a, V b) { return IfThenElse(IsNaN(b), b, AtMost(a, b)); }
HWY_INLINE V Maximum(V a, V b) { return IfThenElse(IsNaN(b), b, AtLeast(a, b)); }
HWY_INLINE V Clip(V x, V low, V high) { return AtLeast(AtMost(x, high), low); }

HWY_INLINE V IsLess(V a, V b) { return OneIf(Lt(a, b)); }
HWY_INLINE V IsAtMost(V a, V b) { return OneIf(Le(a, b)); }
HWY_INLINE V IsGreater(V a, V b) { return OneIf(Gt(a, b)); }
HWY_INLINE V IsAtLeast(V a, V b) { return OneIf(Ge(a, b)); }
HWY_INLINE V IsEqual(V a, V b) { return OneIf(Eq(a, b)); }
HWY_INLINE V IsNotANumber(V x) { return OneIf(IsNaN(x)); }
HWY_INLINE V Select(V condition, V a, V b) { return IfThenElse(Eq(condition, All(0)), b, a); }

HWY_INLINE V RoundDown(V x) { return Floor(x); }
HWY_INLINE V RoundToEven(V x) { return Round(x); }
HWY_INLINE V RoundUp(V x) { return Floor(Add(x, All(0.5))); }
HWY_INLINE V RoundAway(V x) { return CopySign(RoundUp(Abs(x)), x); }
HWY_INLINE V RoundToFloat32(V x) { return hn::PromoteTo(d, hn::DemoteTo(Floats(), x)); }
HWY_INLINE V NearestProduct(V a, V b) { return Round(Mul(a, b)); }

// Returns floor(sum * factor + 1/2) exactly, although the product has up to 62 bits.
HWY_INLINE V RoundedProduct(V sum, V factor) {
#if HWY_NATIVE_FMA  // The guess is too high only if the sum has been rounded up to an integer.
  const V guess = Floor(MulAdd(sum, factor, All(0.5)));
  return Sub(guess, OneIf(Lt(MulAdd(sum, factor, Sub(All(0.5), guess)), All(0))));
#else  // The product is taken in two parts.
  const V up = All(0x1p16), down = All(0x1p-16);
  const V coarse = Mul(Floor(Mul(factor, up)), down);
  const V fine = Add(Mul(sum, Sub(factor, coarse)), All(0.5));
  return Floor(Add(Mul(sum, coarse), Mul(Floor(Mul(fine, up)), down)));
#endif
}

HWY_INLINE V RescaleInFloat(V sum, V factor) {
  return hn::PromoteTo(d, Round(Mul(hn::DemoteTo(Floats(), sum), hn::DemoteTo(Floats(), factor))));
}
HWY_INLINE V RescaleTwiceUp(V sum, V factor, V shift) {
  return RoundUp(Mul(RoundedProduct(sum, factor), shift));
}
HWY_INLINE V RescaleTwiceAway(V sum, V factor, V shift) {
  return RoundAway(Mul(RoundedProduct(sum, factor), shift));
}

template <auto kFunction, size_t... kOperands>
void MapLoop(const Operand* operands, double* out, int64_t count, int64_t) {
  // These are copies, since vector stores may alias anything, and would force reloads.
  Operand at[] = {operands[kOperands]...};
  for (int64_t chunk = 0; chunk < count; chunk += kChunk) {
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kChunk; i += kLanes) {
      hn::StoreU(kFunction(hn::LoadU(d, at[kOperands].values + i)...), d, out + chunk + i);
    }
    ((at[kOperands].values += at[kOperands].stride), ...);
  }
}

template <auto kFunction, size_t... kOperands>
Instruction Map(std::string_view name, std::index_sequence<kOperands...>) {
  return {name, sizeof...(kOperands), Instruction::kMap, MapLoop<kFunction, kOperands...>};
}

template <auto kFunction, int kArity>
Instruction Map(std::string_view name) {
  return Map<kFunction>(name, std::make_index_sequence<kArity>());
}

// Exp and Log are scalar loops, since only scales and small tables go through them.
void Exp(const Operand* x, double* out, int64_t count, int64_t) {
  for (int64_t i = 0; i < count; ++i) out[i] = std::exp(x->values[i]);
}
void Log(const Operand* x, double* out, int64_t count, int64_t) {
  for (int64_t i = 0; i < count; ++i) out[i] = std::log(x->values[i]);
}

// An index beyond the table reads its nearest end, and NaN reads the first entry.
void EntriesAt(const Operand* operands, double* out, int64_t count, int64_t width) {
  const double *table = operands[0].values, *indices = operands[1].values;
  for (int64_t i = 0; i < count; i += kLanes) {
    const V index = hn::LoadU(d, indices + i);
    const V inside = Min(IfThenElseZero(Gt(index, All(0)), index), All(width - 1));
    const auto whole = hn::DemoteTo(hn::Rebind<int32_t, Doubles>(), inside);
    const auto wide = hn::PromoteTo(hn::RebindToSigned<Doubles>(), whole);
    hn::StoreU(GatherIndex(d, table, wide), d, out + i);
  }
}

// Sums each row. The terms are whole numbers, so their order does not matter.
void RowSums(const Operand* x, double* out, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row) {
    const double* values = x->values + row * width;
    V sums = All(0);
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) sums = Add(sums, hn::LoadU(d, values + i));
    out[row] = hn::ReduceSum(d, Add(sums, hn::LoadN(d, values + i, width - i)));
  }
}

void RowMaxima(const Operand* x, double* out, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row) {
    const double* values = x->values + row * width;
    const V lowest = All(-kInfinity<double>);
    V maxima = lowest;
    int64_t i = 0;
    for (; i + kLanes <= width; i += kLanes) maxima = Max(maxima, hn::LoadU(d, values + i));
    out[row] = hn::ReduceMax(d, Max(maxima, hn::LoadNOr(lowest, d, values + i, width - i)));
  }
}

// Adds each row in float32, from left to right. Several rows at once hide each sum's latency.
void RowSumsInOrder(const Operand* x, double* out, int64_t count, int64_t width) {
  constexpr int64_t kRows = 4;
  for (int64_t first = 0; first < count; first += kRows) {
    float sums[kRows] = {};
    for (int64_t i = 0; i < width; ++i) {
      for (int64_t row = 0; row < kRows; ++row) {
        sums[row] += static_cast<float>(x->values[std::min(first + row, count - 1) * width + i]);
      }
    }
    std::copy_n(sums, kRows, out + first);
  }
}

void Spread(const Operand* x, double* out, int64_t count, int64_t width) {
  for (int64_t row = 0; row < count; ++row) std::fill_n(out + row * width, width, x->values[row]);
}

template <class From, class To>
void Convert(const From* HWY_RESTRICT x, To* HWY_RESTRICT out, int64_t count) {
  for (int64_t i = 0; i < count; ++i) out[i] = static_cast<To>(x[i]);
}

const InstructionSet& Instructions() {
  static const InstructionSet set{{
                                      Map<Sum, 2>("AddV2"),
                                      Map<Difference, 2>("Sub"),
                                      Map<Product, 2>("Mul"),
                                      Map<ProductNoNan, 2>("MulNoNan"),
                                      Map<Quotient, 2>("RealDiv"),
                                      Map<QuotientNoNan, 2>("DivNoNan"),
                                      Map<Negative, 1>("Neg"),
                                      Map<Magnitude, 1>("Abs"),
                                      Map<Sign, 1>("Sign"),
                                      Map<Minimum, 2>("Minimum"),
                                      Map<Maximum, 2>("Maximum"),
                                      Map<IsLess, 2>("Less"),
                                      Map<IsAtMost, 2>("LessEqual"),
                                      Map<IsGreater, 2>("Greater"),
                                      Map<IsAtLeast, 2>("GreaterEqual"),
                                      Map<IsEqual, 2>("Equal"),
                                      Map<IsNotANumber, 1>("IsNan"),
                                      Map<Product, 2>("LogicalAnd"),
                                      Map<Select, 3>("SelectV2"),
                                      Map<RoundDown, 1>("Floor"),
                                      Map<RoundToEven, 1>("Rint"),
                                      {"Exp", 1, Instruction::kMap, Exp},
                                      {"Log", 1, Instruction::kMap, Log},
                                      {"Sum", 1, Instruction::kReduce, RowSums},
                                      {"Max", 1, Instruction::kReduce, RowMaxima},
                                      Map<Binade, 1>("binade"),
                                      Map<Clip, 3>("clip"),
                                      Map<RoundUp, 1>("round_up"),
                                      Map<RoundAway, 1>("round_away"),
                                      Map<RoundToFloat32, 1>("round_to_float32"),
                                      Map<NearestProduct, 2>("nearest_product"),
                                      Map<RescaleInFloat, 2>("rescale_in_float"),
                                      Map<RescaleTwiceUp, 3>("rescale_twice_up"),
                                      Map<RescaleTwiceAway, 3>("rescale_twice_away"),
                                      {"entries_at", 2, Instruction::kGather, EntriesAt},
                                      {"sum_in_order", 1, Instruction::kReduce, RowSumsInOrder},
                                  },
                                  Convert<float, double>,
                                  Convert<double, float>,
                                  Spread};
  return set;
}

}  // namespace
}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {

HWY_EXPORT(Instructions);
const InstructionSet& InstructionsForThisCpu() { return HWY_DYNAMIC_DISPATCH(Instructions)(); }

}  // namespace qdq
#endif  // HWY_ONCE
