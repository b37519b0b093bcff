// Highway compiles this file once per instruction set, and picks among them at run time.

#include "kernels/cpu_loops.h"

#include <algorithm>
#include <utility>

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

#include "kernels/limits-inl.h"

#define QDQ_RULE HWY_INLINE
#include "kernels/rules-inl.h"
#undef QDQ_RULE

// Where the CPU cannot convert float16 itself, Highway's emulation loses NaN and infinity.
template <class T>
constexpr bool kHasVectors = !std::is_same_v<T, hwy::float16_t> || HWY_TARGET <= HWY_AVX2 ||
                             (HWY_ARCH_ARM_A64 && (HWY_TARGET & HWY_ALL_NEON) != 0);

// Loads and stores vectors of the compute type R in arrays of T. A nonzero `part` is the number of
// elements in a partial vector.
template <class R, class T>
struct Arrays {
  static constexpr Tag<R> d{};
  static constexpr hn::Rebind<T, Tag<R>> stored{};

  static HWY_INLINE Vector<R> Load(const void* array, int64_t at, int64_t part = 0) {
    const T* from = static_cast<const T*>(array) + at;
    if constexpr (kHasVectors<T>) {
      const auto values = part ? hn::LoadN(stored, from, part) : hn::LoadU(stored, from);
      if constexpr (std::is_same_v<R, T>) {
        return values;
      } else {
        return hn::PromoteTo(d, values);
      }
    } else {
      return LoadEach(from, part ? part : kLanes<R>);
    }
  }

  static HWY_INLINE void Store(Vector<R> results, void* array, int64_t at, int64_t part = 0) {
    T* to = static_cast<T*>(array) + at;
    if constexpr (std::is_same_v<R, T>) {
      part ? hn::StoreN(results, d, to, part) : hn::StoreU(results, d, to);
    } else if constexpr (kHasVectors<T>) {
      const auto values = hn::DemoteTo(stored, results);
      part ? hn::StoreN(values, stored, to, part) : hn::StoreU(values, stored, to);
    } else {
      StoreEach(results, to, part ? part : kLanes<R>);
    }
  }

  static HWY_NOINLINE Vector<R> LoadEach(const T* from, int64_t count) {
    R lanes[kLanes<R>] = {};
    for (int64_t i = 0; i < count; ++i) lanes[i] = scalar::Read<R>(Storage::kFloat16, from, i);
    return hn::LoadU(d, lanes);
  }

  static HWY_NOINLINE void StoreEach(Vector<R> results, T* to, int64_t count) {
    R lanes[kLanes<R>];
    hn::StoreU(results, d, lanes);
    for (int64_t i = 0; i < count; ++i) scalar::Write(Storage::kFloat16, to, i, lanes[i]);
  }
};

// Calls `access` with the `Arrays` for a storage type. This branch around each load and store is
// always predicted, and avoids a copy of every loop for each storage type.
template <class R, class Access>
HWY_INLINE void WithArrays(Storage storage, const Access& access) {
  if constexpr (std::is_same_v<R, float>) {
    if (storage == Storage::kFloat16) return access(Arrays<R, hwy::float16_t>());
    if (storage == Storage::kBfloat16) return access(Arrays<R, hwy::bfloat16_t>());
  }
  access(Arrays<R, R>());
}

#define QDQ_INLINE_LAMBDA HWY_ATTR __attribute__((always_inline))

// Prefetches `kCount` vectors, well ahead of element `at`. The hardware's prefetcher falls behind
// these loops, which then take several times longer on a tensor that is not in cache.
template <int kCount, class P, class R>
HWY_INLINE void Prefetch(const Tensors& tensors, int64_t at) {
  constexpr size_t kAhead = 4096;
  const auto ask = [&](size_t width) QDQ_INLINE_LAMBDA {
    for (size_t line = 0; line < kCount * kLanes<R> * width; line += kCacheLine) {
      // The address is computed as an integer, since it may lie past the end. A prefetch never
      // faults.
      const auto ahead = [&](const void* array) QDQ_INLINE_LAMBDA {
        return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(array) + at * width +
                                             kAhead + line);
      };
      __builtin_prefetch(ahead(tensors.x));
      if constexpr (P::reads_gradient) __builtin_prefetch(ahead(tensors.dy));
      if constexpr (P::writes) __builtin_prefetch(ahead(tensors.out), /*rw=*/1);
    }
  };
  tensors.storage == Storage::kReal ? ask(sizeof(R)) : ask(sizeof(uint16_t));
}

// Applies the pass to `kCount` whole vectors that lie `stride` apart and share their constants.
template <int kCount, class P, class V, class R = hn::TFromV<V>>
HWY_INLINE void ApplyToVectors(P pass, const ChannelOf<P, V>& channel, const Tensors& tensors,
                               int64_t at, int64_t stride, Pair<V>& totals) {
  const Tag<R> d;
  V values[kCount], dy[kCount];
  WithArrays<R>(tensors.storage, [&](auto arrays) QDQ_INLINE_LAMBDA {
    HWY_UNROLL(4)
    for (int k = 0; k < kCount; ++k) {
      values[k] = arrays.Load(tensors.x, at + k * stride);
      dy[k] = P::reads_gradient ? arrays.Load(tensors.dy, at + k * stride) : values[k];
    }
  });
  // Most vectors reduce into a fresh pair, so that they need not wait for the previous call.
  constexpr Pair<R> neutral = Neutral<P::reduction, R>();
  Pair<V> parts[2] = {totals, {hn::Set(d, neutral.first), hn::Set(d, neutral.second)}};
  HWY_UNROLL(4)
  for (int k = 0; k < kCount; ++k) {
    values[k] = Apply(pass, channel, values[k], dy[k], parts[k != kCount - 1]);
  }
  if constexpr (P::reduces && kCount > 1) Merge<P::reduction>(parts[0], parts[1]);
  totals = parts[0];
  if constexpr (P::writes) {
    WithArrays<R>(tensors.storage, [&](auto arrays) QDQ_INLINE_LAMBDA {
      HWY_UNROLL(4)
      for (int k = 0; k < kCount; ++k) arrays.Store(values[k], tensors.out, at + k * stride);
    });
  }
}

template <class R>
HWY_NOINLINE Vector<R> LoadHalves(Storage storage, const void* array, int64_t at, int64_t count) {
  Vector<R> values;
  WithArrays<R>(storage, [&](auto arrays) HWY_ATTR { values = arrays.Load(array, at, count); });
  return values;
}

template <class V, class R = hn::TFromV<V>>
HWY_NOINLINE void StoreHalves(V values, Storage storage, void* array, int64_t at, int64_t count) {
  WithArrays<R>(storage, [&](auto arrays) HWY_ATTR { arrays.Store(values, array, at, count); });
}

// Applies the pass to `count` elements, fewer than a vector holds. 16-bit elements are loaded and
// stored by functions that are not inlined.
template <class P, class V, class R = hn::TFromV<V>>
HWY_INLINE void ApplyToTail(P pass, const ChannelOf<P, V>& channel, const Tensors& tensors,
                            int64_t at, int64_t count, Pair<V>& totals) {
  const bool is_real = std::is_same_v<R, double> || tensors.storage == Storage::kReal;
  const auto load = [&](const void* array) QDQ_INLINE_LAMBDA {
    return is_real ? hn::LoadN(Tag<R>(), static_cast<const R*>(array) + at, count)
                   : LoadHalves<R>(tensors.storage, array, at, count);
  };
  const V x = load(tensors.x);
  Pair<V> updated = totals;
  const V result = Apply(pass, channel, x, P::reads_gradient ? load(tensors.dy) : x, updated);
  if constexpr (P::writes) {
    is_real ? hn::StoreN(result, Tag<R>(), static_cast<R*>(tensors.out) + at, count)
            : StoreHalves(result, tensors.storage, tensors.out, at, count);
  }
  const auto real = hn::FirstN(Tag<R>(), count);
  totals = {IfThenElse(real, updated.first, totals.first),
            IfThenElse(real, updated.second, totals.second)};
}

#undef QDQ_INLINE_LAMBDA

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
HWY_INLINE Pair<R> SweepRun(P pass, const R* constants, const Tensors& tensors, int64_t at,
                            int64_t stop) {
  const Tag<R> d;
  const auto channel = Broadcast<P>(constants, std::make_index_sequence<kConstants<P>>());
  constexpr Pair<R> neutral = Neutral<P::reduction, R>();
  Pair<Vector<R>> totals{hn::Set(d, neutral.first), hn::Set(d, neutral.second)};
  for (; at + 4 * kLanes<R> <= stop; at += 4 * kLanes<R>) {
    Prefetch<4, P, R>(tensors, at);
    ApplyToVectors<4>(pass, channel, tensors, at, kLanes<R>, totals);
  }
  for (; at + kLanes<R> <= stop; at += kLanes<R>) {
    ApplyToVectors<1>(pass, channel, tensors, at, 0, totals);
  }
  if (at < stop) ApplyToTail(pass, channel, tensors, at, stop - at, totals);

  if constexpr (P::reduction == Reduction::kExtremes) {
    return {hn::ReduceMin(d, totals.first), hn::ReduceMax(d, totals.second)};
  } else if constexpr (P::reduction == Reduction::kSums) {
    return {hn::ReduceSum(d, totals.first), hn::ReduceSum(d, totals.second)};
  } else {
    return neutral;
  }
}

// Applies the pass to the first `columns` columns of `kCount` rows.
template <int kCount, class P, class R>
HWY_INLINE void SweepRows(const RowsJob<P, R>& job, int64_t start, int64_t columns, R* partials) {
  const Tag<R> d;
  for (int64_t i = 0; i < columns; i += kLanes<R>) {
    const auto channel =
        LoadColumns<P>(job.table + i, job.padded_width, std::make_index_sequence<kConstants<P>>());
    Pair<Vector<R>> totals{hn::Zero(d), hn::Zero(d)};
    if constexpr (P::reduces) {
      totals = {hn::LoadU(d, partials + i), hn::LoadU(d, partials + job.padded_width + i)};
    }
    if (HWY_LIKELY(i + kLanes<R> <= columns)) {
      // Prefetch in memory order, beyond the current rows.
      Prefetch<kCount, P, R>(job.tensors, start + (kCount - 1) * job.width + kCount * i);
      ApplyToVectors<kCount>(job.pass, channel, job.tensors, start + i, job.width, totals);
    } else {
      HWY_UNROLL(1)
      for (int k = 0; k < kCount; ++k) {
        ApplyToTail(job.pass, channel, job.tensors, start + k * job.width + i, columns - i, totals);
      }
    }
    if constexpr (P::reduces) {
      hn::StoreU(totals.first, d, partials + i);
      hn::StoreU(totals.second, d, partials + job.padded_width + i);
    }
  }
}

// The jobs are taken by value: vector stores may alias anything, and would force reloads.

template <class P, class R>
void Sweep(const RunsJob<P, R> job, int64_t begin, int64_t end) {
  const Layout layout = job.tensors.layout;
  int64_t run = begin / job.pieces_per_run, piece = begin % job.pieces_per_run;
  int64_t channel = run % layout.channels;
  for (int64_t unit = begin; unit < end; ++unit) {
    const int64_t at = run * layout.inner + piece * job.piece_size;
    const int64_t stop = std::min(at + job.piece_size, (run + 1) * layout.inner);
    [[maybe_unused]] const Pair<R> totals =
        SweepRun(job.pass, job.channels + channel * kConstants<P>, job.tensors, at, stop);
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
  const int64_t group = kRowsAtOnce * job.width, unit_size = job.rows_per_unit * job.width;
  // With little to load or convert, a pass gains more from going through memory in order.
  const bool groups_rows = P::reduces || kConstants<P> > 4 || job.tensors.storage != Storage::kReal;
  for (int64_t unit = begin; unit < end; ++unit) {
    R* partials = nullptr;
    if constexpr (P::reduces) {
      constexpr Pair<R> neutral = Neutral<P::reduction, R>();
      partials = job.partials + unit * 2 * job.padded_width;
      std::fill_n(partials, job.padded_width, neutral.first);
      std::fill_n(partials + job.padded_width, job.padded_width, neutral.second);
    }
    const int64_t stop = std::min((unit + 1) * unit_size, job.tensors.layout.size());
    int64_t at = unit * unit_size;
    for (; groups_rows && at + group <= stop; at += group) {
      SweepRows<kRowsAtOnce>(job, at, job.width, partials);
    }
    for (; at < stop; at += job.width) {
      SweepRows<1>(job, at, std::min(job.width, stop - at), partials);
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
