// The basic types of the native kernels: pointers and sizes, and nothing from TensorFlow.
//
// Throughout, R is the real type that a kernel computes in (float or double), and V is either an R
// or a SIMD vector of them.

#ifndef KERAS_QDQ_KERNELS_TYPES_H_
#define KERAS_QDQ_KERNELS_TYPES_H_

#include <cstdint>
#include <limits>

#ifdef __CUDACC__
#define QDQ_DEVICE __device__
#define QDQ_HOST_DEVICE __host__ __device__
#else
#define QDQ_DEVICE
#define QDQ_HOST_DEVICE
#endif

namespace qdq {

template <class R>
constexpr R kInfinity = std::numeric_limits<R>::infinity();
template <class R>
constexpr R kNaN = std::numeric_limits<R>::quiet_NaN();
template <class R>
constexpr R kLargest = std::numeric_limits<R>::max();
template <class R>
constexpr R kSmallestNormal = std::numeric_limits<R>::min();

QDQ_HOST_DEVICE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
QDQ_HOST_DEVICE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// Any tensor, seen as [outer, channels, inner].
struct Layout {
  int64_t outer, channels, inner;

  QDQ_HOST_DEVICE int64_t size() const { return outer * channels * inner; }
};

// How a tensor's elements lie in memory. The 16-bit types are computed in float.
enum class Storage { kReal, kFloat16, kBfloat16 };

// The large tensors of one op. `out` may be the same buffer as an input.
struct Tensors {
  Layout layout;
  Storage storage;
  const void* x;
  const void* dy;
  void* out;
};

// The running result of a reduction: (min, max), or two sums.
template <class V>
struct Pair {
  V first, second;
};

enum class Reduction { kNone, kExtremes, kSums };

template <Reduction kKind, class R>
QDQ_HOST_DEVICE constexpr Pair<R> Neutral() {
  return kKind == Reduction::kExtremes ? Pair<R>{kInfinity<R>, -kInfinity<R>} : Pair<R>{0, 0};
}

// The output of a reduction: one pair per channel, or with `count == 1` one for the whole tensor.
struct Totals {
  Pair<double>* values = nullptr;
  int64_t count = 0;
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_TYPES_H_
