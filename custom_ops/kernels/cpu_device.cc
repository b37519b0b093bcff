#include "kernels/cpu_device.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <numeric>
#include <thread>

#include "kernels/cpu_loops.h"
#include "kernels/kernels-inl.h"
#include "kernels/scalar.h"

namespace qdq {
namespace {

// The elements in a unit of work: few enough for a sum in float to stay accurate.
constexpr int64_t kUnitSize = 1 << 14;
// Below this, waking a thread costs more than it saves.
constexpr int64_t kElementsPerThread = 1 << 16;

// Returns whether a RowsJob suits the layout better than a RunsJob. Rows cost a table entry per
// column, and runs cost a short set-up each.
bool SuitsRows(const Layout& layout) {
  return layout.channels > 1 && layout.inner < 256 && layout.outer >= layout.inner &&
         (layout.inner < kMaxLanes || layout.channels * layout.inner <= kUnitSize);
}

// Returns a row width that is a multiple of `channels * inner`. The width also fills whole vectors,
// if the table of constants then stays small compared with the data.
int64_t RowWidth(const Layout& layout) {
  const int64_t period = layout.channels * layout.inner;
  const int64_t whole_vectors = std::lcm(period, kMaxLanes);
  const int64_t limit = std::min<int64_t>(2048, layout.size() / 4);
  if (whole_vectors <= limit) return whole_vectors;
  return period * std::max<int64_t>(1, std::min<int64_t>(limit, 256) / period);
}

}  // namespace

void* CpuDevice::AllocateBytes(size_t bytes) {
  if (bytes == 0) return nullptr;
  size_t space = bytes + kCacheLine;
  void* memory = scratch_.emplace_back(new (std::nothrow) std::byte[space]).get();
  ok_ = ok_ && memory != nullptr;
  return ok_ ? std::align(kCacheLine, bytes, memory, space) : nullptr;
}

// The calling thread works too, and waits only for units that are under way. A pool thread that
// starts late finds nothing left, so a busy pool can slow an op to one thread's pace but cannot
// stall it.
void CpuDevice::Share(int64_t units, int64_t elements,
                      const std::function<void(int64_t, int64_t)>& work) {
  const int64_t threads = std::min({int64_t{threads_}, units, elements / kElementsPerThread});
  if (threads <= 1) return work(0, units);

  struct Progress {
    std::atomic<int64_t> claimed{0}, finished{0};
  };
  const auto progress = std::make_shared<Progress>();
  const int64_t batch = CeilDiv(units, threads * 8);
  const auto drain = [progress, batch, units, work = &work] {
    for (int64_t begin; (begin = progress->claimed.fetch_add(batch)) < units;) {
      const int64_t end = std::min(begin + batch, units);
      (*work)(begin, end);
      progress->finished += end - begin;
    }
  };
  for (int64_t helper = 1; helper < threads; ++helper) schedule_(drain);
  drain();
  while (progress->finished < units) std::this_thread::yield();
}

template <class P, template <class> class Channel, class R>
void CpuDevice::Team::Sweep(P pass, const Channel<R>* channels, Totals totals) {
  static_assert(std::is_same_v<Channel<R>, ChannelOf<P, R>>);
  if (!device.ok_) return;
  std::fill_n(totals.values, totals.count, Neutral<P::reduction, double>());
  if (tensors.layout.size() == 0) return;
  const R* constants = reinterpret_cast<const R*>(channels);
  if (SuitsRows(tensors.layout)) {
    device.SweepRows(pass, tensors, constants, totals);
  } else {
    device.SweepRuns(pass, tensors, constants, totals);
  }
}

template <class P, class R>
void CpuDevice::SweepRuns(P pass, const Tensors& tensors, const R* channels, Totals totals) {
  RunsJob<P, R> job{pass, tensors, channels, 0, kUnitSize, nullptr};
  Layout& layout = job.tensors.layout;
  if (layout.channels == 1) layout = {1, 1, layout.size()};
  job.pieces_per_run = CeilDiv(layout.inner, job.piece_size);
  const int64_t units = layout.outer * layout.channels * job.pieces_per_run;
  if constexpr (P::reduces) job.partials = Allocate<Pair<R>>(units);
  if (!ok_) return;

  Share(units, layout.size(), [&](int64_t begin, int64_t end) { RunUnits(job, begin, end); });

  if constexpr (P::reduces) {
    const Pair<R>* partial = job.partials;
    for (int64_t outer = 0; outer < layout.outer; ++outer) {
      for (int64_t c = 0; c < layout.channels; ++c) {
        Pair<double>& total = totals.values[totals.count == 1 ? 0 : c];
        for (int64_t piece = 0; piece < job.pieces_per_run; ++piece) {
          scalar::MergeWider<P::reduction>(total, *partial++);
        }
      }
    }
  }
}

template <class P, class R>
void CpuDevice::SweepRows(P pass, const Tensors& tensors, const R* channels, Totals totals) {
  const Layout& layout = tensors.layout;
  const int64_t width = RowWidth(layout), padded = RoundUp(width, kMaxLanes);
  const int64_t period = layout.channels * layout.inner, rows = CeilDiv(layout.size(), width);
  // Each unit of a reduction leaves a row of partial results, which one thread has to merge.
  const int64_t wanted_rows = std::max(kUnitSize / width, P::reduces ? 128 : kRowsAtOnce);
  const int64_t even_units = RoundUp(CeilDiv(rows, wanted_rows), 2);
  const int64_t rows_per_unit = RoundUp(CeilDiv(rows, even_units), kRowsAtOnce);
  const int64_t units = CeilDiv(rows, rows_per_unit);

  R* table = Allocate<R>(kConstants<P> * padded);
  R* partials = P::reduces ? Allocate<R>(units * 2 * padded) : nullptr;
  double* columns = P::reduces ? Allocate<double>(2 * padded) : nullptr;
  if (!ok_) return;
  for (int64_t k = 0; k < kConstants<P>; ++k) {
    R* line = table + k * padded;
    if (layout.inner == 1) {
      for (int64_t c = 0; c < layout.channels; ++c) line[c] = channels[c * kConstants<P> + k];
    } else {
      for (int64_t c = 0; c < layout.channels; ++c) {
        std::fill_n(line + c * layout.inner, layout.inner, channels[c * kConstants<P> + k]);
      }
    }
    for (int64_t done = period; done < padded; done *= 2) {
      std::copy_n(line, std::min(done, padded - done), line + done);
    }
  }

  const RowsJob<P, R> job{pass, tensors, width, padded, rows_per_unit, table, partials};
  Share(units, layout.size(), [&](int64_t begin, int64_t end) { RunUnits(job, begin, end); });

  if constexpr (P::reduces) {
    // Merge down the columns first, which the compiler can vectorize, and then across them.
    std::copy_n(partials, 2 * padded, columns);
    for (int64_t unit = 1; unit < units; ++unit) {
      const R* row = partials + unit * 2 * padded;
      for (int64_t i = 0; i < width; ++i) {
        Pair<double> column{columns[i], columns[padded + i]};
        scalar::MergeWider<P::reduction>(column, Pair<R>{row[i], row[padded + i]});
        columns[i] = column.first;
        columns[padded + i] = column.second;
      }
    }
    for (int64_t i = 0; i < width;) {
      for (int64_t c = 0; c < layout.channels; ++c) {
        Pair<double>& total = totals.values[totals.count == 1 ? 0 : c];
        for (const int64_t end = i + layout.inner; i < end; ++i) {
          scalar::Merge<P::reduction>(total, {columns[i], columns[padded + i]});
        }
      }
    }
  }
}

template struct Kernels<CpuDevice, float>;
template struct Kernels<CpuDevice, double>;

}  // namespace qdq
