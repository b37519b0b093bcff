// Highway compiles this file once per instruction set, and picks among them at run time.

#include "kernels/cpu_loops.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "kernels/cpu_device.h"
#include "kernels/instruction_sets.h"
#include "kernels/scalar.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu_loops.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

template <class R>
using Tag = hn::CappedTag<R, kMaxLanes>;
template <class R>
using Vector = hn::Vec<Tag<R>>;
template <class R>
constexpr int64_t kLanes = hn::MaxLanes(Tag<R>());

template <class V>
HWY_INLINE V Constant(float value) {
  return hn::Set(hn::DFromV<V>(), value);
}

// If either is NaN these return `x`, which x86 does in one instruction.
template <class V>
HWY_INLINE V AtMost(V x, V limit) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? Min(limit, x)
                                                : IfThenElse(Lt(limit, x), limit, x);
}
template <class V>
HWY_INLINE V AtLeast(V x, V limit) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? Max(limit, x)
                                                : IfThenElse(Gt(limit, x), limit, x);
}

#define QDQ_RULE HWY_INLINE
#include "kernels/rules-inl.h"
#undef QDQ_RULE

// A stretch of the tensors, in the compute type.
template <class R>
struct Span {
  const R* x;
  const R* dy;
  R* out;
  int64_t size;
};

// Asks for `kCount` vectors' worth of memory, well ahead of element `at`. The hardware's own
// prefetcher falls behind these loops, and on a tensor that is not in cache they then take several
// times longer.
template <int kCount, class P, class R>
HWY_INLINE void Prefetch(const Span<R>& span, int64_t at) {
  constexpr size_t kAhead = 4096;
  for (size_t line = 0; line < kCount * kLanes<R> * sizeof(R); line += kCacheLine) {
    // In integers, since the address may lie past the end. A prefetch never faults.
    const auto ahead = [&](const R* array) HWY_ATTR {
      return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + at * sizeof(R) +
                                           kAhead + line);
    };
    __builtin_prefetch(ahead(span.x));
    if constexpr (P::reads_gradient) __builtin_prefetch(ahead(span.dy));
    if constexpr (P::writes) __builtin_prefetch(ahead(span.out), /*rw=*/1);
  }
}

// Applies the pass to `kCount` whole vectors that lie `stride` apart and share their constants.
template <int kCount, class P, class R, class V = Vector<R>>
HWY_INLINE void ApplyToVectors(P pass, const ChannelOf<P, V>& channel, const Span<R>& span,
                               int64_t at, int64_t stride, Pair<V>& totals) {
  const Tag<R> d;
  V results[kCount];
  // Most vectors reduce into a fresh pair, so that they need not wait for the previous call.
  constexpr Pair<R> neutral = Neutral<P::reduction, R>();
  Pair<V> parts[2] = {totals, {hn::Set(d, neutral.first), hn::Set(d, neutral.second)}};
  HWY_UNROLL(4)
  for (int k = 0; k < kCount; ++k) {
    const V x = hn::LoadU(d, span.x + at + k * stride);
    const V dy = P::reads_gradient ? hn::LoadU(d, span.dy + at + k * stride) : x;
    results[k] = Apply(pass, channel, x, dy, parts[k != kCount - 1]);
  }
  if constexpr (P::reduces && kCount > 1) Merge<P::reduction>(parts[0], parts[1]);
  totals = parts[0];
  if constexpr (P::writes) {
    HWY_UNROLL(4)
    for (int k = 0; k < kCount; ++k) hn::StoreU(results[k], d, span.out + at + k * stride);
  }
}

// Applies the pass to `count` elements, fewer than a vector holds.
template <class P, class R, class V = Vector<R>>
HWY_INLINE void ApplyToTail(P pass, const ChannelOf<P, V>& channel, const Span<R>& span, int64_t at,
                            int64_t count, Pair<V>& totals) {
  const Tag<R> d;
  const V x = hn::LoadN(d, span.x + at, count);
  const V dy = P::reads_gradient ? hn::LoadN(d, span.dy + at, count) : x;
  Pair<V> updated = totals;
  const V result = Apply(pass, channel, x, dy, updated);
  if constexpr (P::writes) hn::StoreN(result, d, span.out + at, count);
  const auto real = hn::FirstN(d, count);
  totals = {IfThenElse(real, updated.first, totals.first),
            IfThenElse(real, updated.second, totals.second)};
}

template <class P, class R, size_t... kIndex>
HWY_INLINE ChannelOf<P, Vector<R>> Broadcast(const R* constants, std::index_sequence<kIndex...>) {
  return {hn::Set(Tag<R>(), constants[kIndex])...};
}

template <class P, class R, size_t... kIndex>
HWY_INLINE ChannelOf<P, Vector<R>> LoadColumns(const R* table, int64_t stride,
                                               std::index_sequence<kIndex...>) {
  return {hn::LoadU(Tag<R>(), table + kIndex * stride)...};
}

template <class P, class R>
HWY_INLINE Pair<R> SweepRun(P pass, const R* constants, const Span<R> span) {
  const Tag<R> d;
  const auto channel = Broadcast<P>(constants, std::make_index_sequence<kConstants<P>>());
  constexpr Pair<R> neutral = Neutral<P::reduction, R>();
  Pair<Vector<R>> totals{hn::Set(d, neutral.first), hn::Set(d, neutral.second)};
  int64_t i = 0;
  for (; i + 4 * kLanes<R> <= span.size; i += 4 * kLanes<R>) {
    Prefetch<4, P>(span, i);
    ApplyToVectors<4>(pass, channel, span, i, kLanes<R>, totals);
  }
  for (; i + kLanes<R> <= span.size; i += kLanes<R>) {
    ApplyToVectors<1>(pass, channel, span, i, 0, totals);
  }
  if (i < span.size) ApplyToTail(pass, channel, span, i, span.size - i, totals);

  if constexpr (P::reduction == Reduction::kExtremes) {
    return {hn::ReduceMin(d, totals.first), hn::ReduceMax(d, totals.second)};
  } else if constexpr (P::reduction == Reduction::kSums) {
    return {hn::ReduceSum(d, totals.first), hn::ReduceSum(d, totals.second)};
  } else {
    return neutral;
  }
}

// Does the first `columns` of `kCount` rows.
template <int kCount, class P, class R>
HWY_INLINE void SweepRows(const RowsJob<P, R>& job, const Span<R>& span, int64_t start,
                          int64_t columns, R* partials) {
  const Tag<R> d;
  for (int64_t i = 0; i < columns; i += kLanes<R>) {
    const auto channel =
        LoadColumns<P>(job.table + i, job.padded_width, std::make_index_sequence<kConstants<P>>());
    Pair<Vector<R>> totals{hn::Zero(d), hn::Zero(d)};
    if constexpr (P::reduces) {
      totals = {hn::LoadU(d, partials + i), hn::LoadU(d, partials + job.padded_width + i)};
    }
    if (HWY_LIKELY(i + kLanes<R> <= columns)) {
      // In memory order, and past the rows in hand.
      Prefetch<kCount, P>(span, start + (kCount - 1) * job.width + kCount * i);
      ApplyToVectors<kCount>(job.pass, channel, span, start + i, job.width, totals);
    } else {
      HWY_UNROLL(1)
      for (int k = 0; k < kCount; ++k) {
        ApplyToTail(job.pass, channel, span, start + k * job.width + i, columns - i, totals);
      }
    }
    if constexpr (P::reduces) {
      hn::StoreU(totals.first, d, partials + i);
      hn::StoreU(totals.second, d, partials + job.padded_width + i);
    }
  }
}

// Where the CPU cannot convert float16 itself, Highway's stand-in loses NaN and infinity.
template <class Half>
constexpr bool kConvertsVectors = std::is_same_v<Half, hwy::bfloat16_t> || HWY_TARGET <= HWY_AVX2 ||
                                  (HWY_ARCH_ARM_A64 && (HWY_TARGET & HWY_ALL_NEON) != 0);

template <class Half>
HWY_NOINLINE void Widen(const Half* from, float* to, int64_t size) {
  const Tag<float> d;
  const hn::Rebind<Half, Tag<float>> half;
  int64_t i = 0;
  if constexpr (kConvertsVectors<Half>) {
    for (; i + kLanes<float> <= size; i += kLanes<float>) {
      hn::StoreU(hn::PromoteTo(d, hn::LoadU(half, from + i)), d, to + i);
    }
    hn::StoreN(hn::PromoteTo(d, hn::LoadN(half, from + i, size - i)), d, to + i, size - i);
  } else {
    for (; i < size; ++i) to[i] = scalar::Read<float>(Storage::kFloat16, from, i);
  }
}

template <class Half>
HWY_NOINLINE void Narrow(const float* from, Half* to, int64_t size) {
  const Tag<float> d;
  const hn::Rebind<Half, Tag<float>> half;
  if constexpr (kConvertsVectors<Half>) {
    int64_t i = 0;
    for (; i + kLanes<float> <= size; i += kLanes<float>) {
      hn::StoreU(hn::DemoteTo(half, hn::LoadU(d, from + i)), half, to + i);
    }
    hn::StoreN(hn::DemoteTo(half, hn::LoadN(d, from + i, size - i)), half, to + i, size - i);
  } else {
    for (int64_t i = 0; i < size; ++i) scalar::Write(Storage::kFloat16, to, i, from[i]);
  }
}

// Presents the tensors in the compute type. 16-bit data goes through a small buffer, which stays in
// cache and spares us a copy of every loop for each storage type.
template <class P, class R>
class Window {
 public:
  Window(const Tensors& tensors, int64_t granule)
      : tensors_(tensors), capacity_(direct() ? tensors.layout.size() : RoundUp(2048, granule)) {
    if (!direct()) buffer_.resize(2 * capacity_);
  }

  // Elements from `begin` on: up to `end`, or else a whole number of granules.
  HWY_INLINE Span<R> Open(int64_t begin, int64_t end) {
    const int64_t size = std::min(end - begin, capacity_);
    if (direct()) {
      return {static_cast<const R*>(tensors_.x) + begin,
              P::reads_gradient ? static_cast<const R*>(tensors_.dy) + begin : nullptr,
              P::writes ? static_cast<R*>(tensors_.out) + begin : nullptr, size};
    }
    R* const x = buffer_.data();
    Fill(x, tensors_.x, begin, size);
    if constexpr (P::reads_gradient) Fill(x + capacity_, tensors_.dy, begin, size);
    return {x, x + capacity_, x, size};
  }

  HWY_INLINE void Close(int64_t begin, const Span<R>& span) {
    if constexpr (P::writes && std::is_same_v<R, float>) {
      if (tensors_.storage == Storage::kFloat16) {
        Narrow(span.out, static_cast<hwy::float16_t*>(tensors_.out) + begin, span.size);
      } else if (tensors_.storage == Storage::kBfloat16) {
        Narrow(span.out, static_cast<hwy::bfloat16_t*>(tensors_.out) + begin, span.size);
      }
    }
  }

 private:
  bool direct() const { return std::is_same_v<R, double> || tensors_.storage == Storage::kReal; }

  void Fill(R* to, const void* from, int64_t begin, int64_t size) const {
    if constexpr (std::is_same_v<R, float>) {
      if (tensors_.storage == Storage::kFloat16) {
        Widen(static_cast<const hwy::float16_t*>(from) + begin, to, size);
      } else {
        Widen(static_cast<const hwy::bfloat16_t*>(from) + begin, to, size);
      }
    }
  }

  const Tensors tensors_;
  const int64_t capacity_;
  std::vector<R> buffer_;
};

// The jobs are taken by value: vector stores may alias anything, and would force reloads.

template <class P, class R>
void Sweep(const RunsJob<P, R> job, int64_t begin, int64_t end) {
  const Layout layout = job.tensors.layout;
  Window<P, R> window(job.tensors, 1);
  int64_t run = begin / job.pieces_per_run, piece = begin % job.pieces_per_run;
  int64_t channel = run % layout.channels;
  for (int64_t unit = begin; unit < end; ++unit) {
    int64_t at = run * layout.inner + piece * job.piece_size;
    const int64_t stop = std::min(at + job.piece_size, (run + 1) * layout.inner);
    Pair<R> totals = Neutral<P::reduction, R>();
    while (at < stop) {
      const Span<R> span = window.Open(at, stop);
      const Pair<R> part = SweepRun(job.pass, job.channels + channel * kConstants<P>, span);
      scalar::Merge<P::reduction>(totals, part);
      window.Close(at, span);
      at += span.size;
    }
    if constexpr (P::reduces) job.partials[unit] = totals;
    if (++piece == job.pieces_per_run) {
      piece = 0;
      ++run;
      if (++channel == layout.channels) channel = 0;
    }
  }
}

template <class P, class R>
void Sweep(const RowsJob<P, R> job, int64_t begin, int64_t end) {
  const int64_t group = kRowsAtOnce<P> * job.width, unit_size = job.rows_per_unit * job.width;
  Window<P, R> window(job.tensors, group);
  for (int64_t unit = begin; unit < end; ++unit) {
    R* partials = nullptr;
    if constexpr (P::reduces) {
      constexpr Pair<R> neutral = Neutral<P::reduction, R>();
      partials = job.partials + unit * 2 * job.padded_width;
      std::fill_n(partials, job.padded_width, neutral.first);
      std::fill_n(partials + job.padded_width, job.padded_width, neutral.second);
    }
    const int64_t stop = std::min((unit + 1) * unit_size, job.tensors.layout.size());
    for (int64_t at = unit * unit_size; at < stop;) {
      const Span<R> span = window.Open(at, stop);
      int64_t i = 0;
      for (; i + group <= span.size; i += group) {
        SweepRows<kRowsAtOnce<P>>(job, span, i, job.width, partials);
      }
      for (; i < span.size; i += job.width) {
        SweepRows<1>(job, span, i, std::min(job.width, span.size - i), partials);
      }
      window.Close(at, span);
      at += span.size;
    }
  }
}

template <class Job>
void SweepJob(const Job& job, int64_t begin, int64_t end) {
  Sweep(job, begin, end);
}

const char* TargetName() { return hwy::TargetName(HWY_TARGET); }

}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {

HWY_EXPORT(TargetName);
const char* SimdTarget() { return HWY_DYNAMIC_DISPATCH(TargetName)(); }

template <class Job>
void RunUnits(const Job& job, int64_t begin, int64_t end) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(SweepJob<Job>)(job, begin, end);
}

#define QDQ_INSTANTIATE(...)                                                     \
  template void RunUnits(const RunsJob<__VA_ARGS__, float>&, int64_t, int64_t);  \
  template void RunUnits(const RunsJob<__VA_ARGS__, double>&, int64_t, int64_t); \
  template void RunUnits(const RowsJob<__VA_ARGS__, float>&, int64_t, int64_t);  \
  template void RunUnits(const RowsJob<__VA_ARGS__, double>&, int64_t, int64_t)

QDQ_INSTANTIATE(RangePass);
QDQ_INSTANTIATE(RangeGradPass);
QDQ_INSTANTIATE(ObservePass);
QDQ_INSTANTIATE(SnapPass<false>);
QDQ_INSTANTIATE(SnapPass<true>);
QDQ_INSTANTIATE(GridGradPass);
QDQ_INSTANTIATE(SnapGradPass<kWrites, Reduction::kNone>);
QDQ_INSTANTIATE(SnapGradPass<kWrites, Reduction::kSums>);
QDQ_INSTANTIATE(SnapGradPass<kReadOnly, Reduction::kSums>);
QDQ_INSTANTIATE(BatchNormGradPass);
QDQ_INSTANTIATE(MomentsPass);

}  // namespace qdq
#endif  // HWY_ONCE
