// The element rules on plain numbers, for GPU threads and for per-channel work on any device.

#ifndef KERAS_QDQ_KERNELS_SCALAR_H_
#define KERAS_QDQ_KERNELS_SCALAR_H_

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/passes.h"
#include "kernels/types.h"

namespace qdq::scalar {

#define QDQ_RULE QDQ_HOST_DEVICE inline

// clang-format off
template <class R> QDQ_RULE R Constant(float value) { return value; }
template <class R> QDQ_RULE R Neg(R a) { return -a; }
template <class R> QDQ_RULE R Add(R a, R b) { return a + b; }
template <class R> QDQ_RULE R Sub(R a, R b) { return a - b; }
template <class R> QDQ_RULE R Mul(R a, R b) { return a * b; }
template <class R> QDQ_RULE R Div(R a, R b) { return a / b; }
template <class R> QDQ_RULE R Round(R a) { return std::rint(a); }
template <class R> QDQ_RULE R Floor(R a) { return std::floor(a); }
template <class R> QDQ_RULE R AtMost(R a, R limit) { return limit < a ? limit : a; }
template <class R> QDQ_RULE R AtLeast(R a, R limit) { return limit > a ? limit : a; }
template <class R> QDQ_RULE bool Eq(R a, R b) { return a == b; }
template <class R> QDQ_RULE bool Le(R a, R b) { return a <= b; }
template <class R> QDQ_RULE bool Ge(R a, R b) { return a >= b; }
template <class R> QDQ_RULE R IfThenElse(bool mask, R yes, R no) { return mask ? yes : no; }
template <class R> QDQ_RULE R IfThenElseZero(bool mask, R yes) { return mask ? yes : 0; }
template <class R> QDQ_RULE R IfThenZeroElse(bool mask, R no) { return mask ? 0 : no; }
QDQ_RULE bool And(bool a, bool b) { return a && b; }
QDQ_RULE bool Or(bool a, bool b) { return a || b; }
QDQ_RULE bool AndNot(bool negated, bool b) { return !negated && b; }
// clang-format on

#include "kernels/rules-inl.h"
#undef QDQ_RULE

template <Reduction kKind, class R>
QDQ_HOST_DEVICE void MergeWider(Pair<double>& total, const Pair<R>& part) {
  Merge<kKind>(total, Pair<double>{part.first, part.second});
}

// Reads element `index` of an array in any storage type. It is too slow for inner loops.
template <class R>
QDQ_HOST_DEVICE R Read(Storage storage, const void* array, int64_t index) {
  if (storage == Storage::kReal) return static_cast<const R*>(array)[index];
  const uint32_t bits = static_cast<const uint16_t*>(array)[index];
  if (storage == Storage::kBfloat16) {
    const uint32_t wide = bits << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }
  const int exponent = (bits >> 10) & 31, fraction = bits & 1023;
  const float size = exponent == 31  ? (fraction ? kNaN<float> : kInfinity<float>)
                     : exponent == 0 ? ldexpf(fraction, -24)
                                     : ldexpf(1024 + fraction, exponent - 25);
  return bits >> 15 ? -size : size;
}

// Returns the bits of the nearest 16-bit float with `fraction_bits`. Ties round to even.
inline uint16_t ToHalfBits(float value, int fraction_bits) {
  const int bias = (1 << (14 - fraction_bits)) - 1, infinity = (2 * bias + 1) << fraction_bits;
  const int sign = std::signbit(value) << 15;
  if (std::isnan(value)) return infinity | 1 << (fraction_bits - 1);
  if (std::isinf(value) || value == 0) return sign | (value == 0 ? 0 : infinity);
  const int exponent = std::max(std::ilogb(value), 1 - bias);
  const int digits = std::lrint(std::ldexp(std::fabs(value), fraction_bits - exponent));
  return sign | std::min(((exponent + bias - 1) << fraction_bits) + digits, infinity);
}

template <class R>
void Write(Storage storage, void* array, int64_t index, R value) {
  if (storage == Storage::kReal) {
    static_cast<R*>(array)[index] = value;
  } else {
    static_cast<uint16_t*>(array)[index] = ToHalfBits(value, storage == Storage::kFloat16 ? 10 : 7);
  }
}

}  // namespace qdq::scalar

#endif  // KERAS_QDQ_KERNELS_SCALAR_H_
