// An op is one cooperative CUDA kernel, with a barrier between its stages. Each stage strides over
// its work, so any number of blocks is correct. Within a stage, threads share data only through a
// warp's shuffles.

#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "kernels/cuda_device.h"
#include "kernels/kernels-inl.h"
#include "kernels/scalar.h"

namespace qdq {
namespace {

constexpr int kWarp = 32;
constexpr int kBlock = 256;
constexpr int kPack = 4;                 // Elements in one vector load.
constexpr int kLoadsInFlight = 2;        // For each thread and input, to hide the memory's latency.
constexpr int64_t kLargestPiece = 2048;  // Elements that a warp takes at a time.
constexpr int64_t kFanIn = 64;           // Partial results that a thread merges at a time.

__device__ int64_t Thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ int64_t Threads() { return int64_t{gridDim.x} * blockDim.x; }

template <class T, int kSize>
struct alignas(sizeof(T) * kSize) Pack {
  T at[kSize];
};

template <class To, class From, int kSize>
__device__ Pack<To, kSize> Convert(const Pack<From, kSize> from) {
  Pack<To, kSize> to;
  for (int k = 0; k < kSize; ++k) to.at[k] = static_cast<To>(from.at[k]);
  return to;
}

template <class T, int kSize>
__device__ Pack<T, kSize>& PackAt(const void* array, int64_t index) {
  return *reinterpret_cast<Pack<T, kSize>*>(static_cast<T*>(const_cast<void*>(array)) + index);
}

// The branches on `storage` go the same way in every thread, and cost less than a kernel for each.
template <class R, int kSize>
__device__ Pack<R, kSize> Load(Storage storage, const void* array, int64_t index) {
  if constexpr (std::is_same_v<R, float>) {
    if (storage == Storage::kFloat16) return Convert<R>(PackAt<__half, kSize>(array, index));
    if (storage == Storage::kBfloat16)
      return Convert<R>(PackAt<__nv_bfloat16, kSize>(array, index));
  }
  return PackAt<R, kSize>(array, index);
}

template <class R, int kSize>
__device__ void Store(Storage storage, void* array, int64_t index, const Pack<R, kSize>& values) {
  if constexpr (std::is_same_v<R, float>) {
    if (storage == Storage::kFloat16) {
      PackAt<__half, kSize>(array, index) = Convert<__half>(values);
      return;
    }
    if (storage == Storage::kBfloat16) {
      PackAt<__nv_bfloat16, kSize>(array, index) = Convert<__nv_bfloat16>(values);
      return;
    }
  }
  PackAt<R, kSize>(array, index) = values;
}

// Applies the pass to packs that lie `stride` apart. A pack has `kChannels` channels: 1, or one for
// each element. The loads are written before the stores, since `out` may alias an input and so the
// compiler cannot reorder them.
template <int kSize, int kChannels, class P, class R>
__device__ void ApplyToPacks(P pass, const Tensors& tensors, int64_t begin, int64_t end,
                             int64_t stride, const ChannelOf<P, R>* channels, Pair<R>* totals) {
  for (int64_t at = begin; at < end; at += kLoadsInFlight * stride) {
    Pack<R, kSize> x[kLoadsInFlight] = {}, dy[kLoadsInFlight] = {};
    for (int n = 0; n < kLoadsInFlight; ++n) {
      if (at + n * stride >= end) continue;
      x[n] = Load<R, kSize>(tensors.storage, tensors.x, at + n * stride);
      if (P::reads_gradient) dy[n] = Load<R, kSize>(tensors.storage, tensors.dy, at + n * stride);
    }
    for (int n = 0; n < kLoadsInFlight; ++n) {
      if (at + n * stride >= end) continue;
      Pack<R, kSize> out;
      for (int k = 0; k < kSize; ++k) {
        const int c = k % kChannels;
        out.at[k] = scalar::Apply(pass, channels[c], x[n].at[k], dy[n].at[k], totals[c]);
      }
      if (P::writes) Store(tensors.storage, tensors.out, at + n * stride, out);
    }
  }
}

// A partial result that threads merge. In float, sums that cancel would lose most of their digits.
using Partial = Pair<double>;

// Merges the values of a warp into its first lane. All lanes must call it.
template <Reduction kKind>
__device__ void MergeWarp(Partial& total) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const double first = __shfl_down_sync(~0u, total.first, distance);
    const double second = __shfl_down_sync(~0u, total.second, distance);
    scalar::Merge<kKind>(total, {first, second});
  }
}

// How an op's sweeps divide its tensors. Each part leaves one partial result for each channel.
struct Plan {
  Tensors tensors;
  bool by_runs;                // True for a long `inner`. Otherwise the sweep goes by columns.
  bool packed;                 // Whether all of a thread's work starts on vector boundaries.
  int64_t piece_size, pieces;  // By runs: a warp takes one piece of one channel's run.
  int64_t bands;               // By columns: a thread takes a few columns of every `bands`-th row.
  int64_t parts;
  int64_t threads;  // How many threads would have work.
};

template <class R>
Plan MakePlan(const Tensors& tensors, int64_t resident_threads) {
  Plan plan{};
  plan.tensors = tensors;
  Layout& layout = plan.tensors.layout;
  if (layout.channels == 1 || layout.size() == 0) layout = {1, layout.channels, layout.size()};
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  const uintptr_t addresses = address(tensors.x) | address(tensors.dy) | address(tensors.out);
  const bool aligned = addresses % sizeof(Pack<R, kPack>) == 0;

  plan.by_runs = layout.channels == 1 || layout.inner >= kWarp || layout.size() == 0;
  if (plan.by_runs) {
    const int64_t share = RoundUp(CeilDiv(layout.size() * kWarp, resident_threads), kWarp);
    plan.packed = aligned && (layout.channels == 1 || layout.inner % kPack == 0);
    plan.piece_size = std::clamp<int64_t>(share, kWarp * kPack, kLargestPiece);
    plan.pieces = CeilDiv(layout.inner, plan.piece_size);
    plan.parts = layout.outer * plan.pieces;
    plan.threads = plan.parts * layout.channels * kWarp;
  } else {
    const int64_t width = layout.channels * layout.inner;
    plan.packed = aligned && width % kPack == 0;
    const int64_t threads_per_row = plan.packed ? width / kPack : width;
    plan.bands = std::clamp<int64_t>(resident_threads / threads_per_row, 1,
                                     CeilDiv(layout.outer, kLoadsInFlight));
    plan.parts = plan.bands * layout.inner;
    plan.threads = plan.bands * threads_per_row;
  }
  return plan;
}

// The two loops call `report(part, channel, total)` with each partial result.

template <class P, class R, class Report>
__device__ void SweepRuns(P pass, const Plan& plan, const ChannelOf<P, R>* channels,
                          Report report) {
  const Layout layout = plan.tensors.layout;
  const int64_t lane = threadIdx.x % kWarp, units = plan.parts * layout.channels;
  for (int64_t unit = Thread() / kWarp; unit < units; unit += Threads() / kWarp) {
    const int64_t run = unit / plan.pieces, piece = unit % plan.pieces, c = run % layout.channels;
    const int64_t begin = run * layout.inner + piece * plan.piece_size;
    const int64_t end = scalar::AtMost(begin + plan.piece_size, (run + 1) * layout.inner);
    const int64_t tail = plan.packed ? end - (end - begin) % kPack : begin;
    const ChannelOf<P, R> channel = channels[c];
    Pair<R> total = Neutral<P::reduction, R>();
    ApplyToPacks<kPack, 1>(pass, plan.tensors, begin + lane * kPack, tail, kWarp * kPack, &channel,
                           &total);
    ApplyToPacks<1, 1>(pass, plan.tensors, tail + lane, end, kWarp, &channel, &total);
    if constexpr (P::reduces) {
      Partial merged{total.first, total.second};
      MergeWarp<P::reduction>(merged);
      if (lane == 0) report(run / layout.channels * plan.pieces + piece, c, merged);
    }
  }
}

// A thread's channels stay in registers, while its warp reads adjacent memory.
template <int kSize, class P, class R, class Report>
__device__ void SweepColumns(P pass, const Plan& plan, const ChannelOf<P, R>* channels,
                             Report report) {
  const Layout layout = plan.tensors.layout;
  const int64_t width = layout.channels * layout.inner, stride = plan.bands * width;
  for (int64_t start = Thread() * kSize; start < stride; start += Threads() * kSize) {
    const int64_t band = start / width, column = start % width;
    ChannelOf<P, R> mine[kSize];
    Pair<R> totals[kSize];
    for (int k = 0; k < kSize; ++k) {
      mine[k] = channels[(column + k) / layout.inner];
      totals[k] = Neutral<P::reduction, R>();
    }
    ApplyToPacks<kSize, kSize>(pass, plan.tensors, start, layout.size(), stride, mine, totals);
    for (int k = 0; k < kSize && P::reduces; ++k) {
      const int64_t c = (column + k) / layout.inner, i = (column + k) % layout.inner;
      report(band * layout.inner + i, c, Partial{totals[k].first, totals[k].second});
    }
  }
}

template <Reduction kKind>
__device__ Partial MergeEvery(int64_t stride, const Partial* partials, int64_t begin, int64_t end) {
  Partial total = Neutral<kKind, double>();
  for (int64_t i = begin; i < end; i += stride) scalar::Merge<kKind>(total, partials[i]);
  return total;
}

}  // namespace

class CudaDevice::Team {
 public:
  Team(const Plan& plan, Partial* partials) : plan_(plan), partials_(partials) {}

  // Each block computes the whole answer, so it need not wait for other blocks.
  template <class F>
  __device__ bool Any(int64_t count, F f) {
    bool found = false;
    for (int64_t i = threadIdx.x; i < count; i += blockDim.x) found |= f(i);
    return __syncthreads_or(found);
  }

  template <class F>
  __device__ void ForEach(int64_t count, F f) {
    AwaitPreviousStep();
    for (int64_t i = Thread(); i < count; i += Threads()) f(i);
  }

  template <class P, template <class> class Channel, class R>
  __device__ void Sweep(P pass, const Channel<R>* channels, Totals totals = {}) {
    AwaitPreviousStep();
    Partial whole = Neutral<P::reduction, double>();
    const auto report = [&](int64_t part, int64_t channel, const Partial& total) {
      if (totals.count == 1) return scalar::Merge<P::reduction>(whole, total);
      partials_[part * totals.count + channel] = total;
    };
    if (plan_.by_runs) {
      SweepRuns<P, R>(pass, plan_, channels, report);
    } else if (plan_.packed) {
      SweepColumns<kPack, P, R>(pass, plan_, channels, report);
    } else {
      SweepColumns<1, P, R>(pass, plan_, channels, report);
    }
    if constexpr (P::reduces) {
      if (totals.count == 1) {
        MergeWarp<P::reduction>(whole);
        if (threadIdx.x % kWarp == 0) partials_[Thread() / kWarp] = whole;
      }
      Fold<P::reduction>(totals.count == 1 ? Threads() / kWarp : plan_.parts, totals);
    }
  }

 private:
  __device__ void AwaitPreviousStep() {
    if (started_) cooperative_groups::this_grid().sync();
    started_ = true;
  }

  // Merges the rows of `partials_` in place, as a tree. Adjacent threads read adjacent memory.
  template <Reduction kKind>
  __device__ void Fold(int64_t rows, Totals totals) {
    for (; rows > kFanIn; rows = CeilDiv(rows, kFanIn)) {
      const int64_t size = rows * totals.count, left = CeilDiv(rows, kFanIn) * totals.count;
      ForEach(left, [&](int64_t i) { partials_[i] = MergeEvery<kKind>(left, partials_, i, size); });
    }
    ForEach(totals.count, [&](int64_t c) {
      totals.values[c] = MergeEvery<kKind>(totals.count, partials_, c, rows * totals.count);
    });
  }

  const Plan plan_;
  Partial* const partials_;
  bool started_ = false;
};

template <class Body>
__global__ void __launch_bounds__(kBlock, 2) Kernel(CudaDevice::Team team, Body body) {
  body(team);
}

void CudaDevice::Check(int status) {
  if (ok() && status != cudaSuccess) error_ = cudaGetErrorString(static_cast<cudaError_t>(status));
}

void CudaDevice::Clear(void* memory, size_t bytes) {
  if (!ok() || bytes == 0) return;
  Check(cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream_)));
}

template <class R, class Body>
void CudaDevice::Run(const Tensors& tensors, Body body) {
  // A barrier needs all blocks on the GPU at once.
  int gpu = 0, multiprocessors = 0, blocks_each = 0;
  Check(cudaGetDevice(&gpu));
  Check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, gpu));
  Check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_each, Kernel<Body>, kBlock, 0));
  if (!ok()) return;
  const int64_t resident = std::max(multiprocessors * blocks_each, 1);
  const Plan plan = MakePlan<R>(tensors, resident * kBlock);
  const int64_t threads = std::clamp<int64_t>(plan.threads, 1, resident * kBlock);
  const int64_t block = std::min<int64_t>(RoundUp(threads, kWarp), kBlock);
  const int64_t blocks = CeilDiv(threads, block);
  Partial* partials =
      Allocate<Partial>(std::max(plan.parts * tensors.layout.channels, blocks * block / kWarp));
  if (!ok()) return;

  cudaLaunchAttribute cooperative{};
  cooperative.id = cudaLaunchAttributeCooperative;
  cooperative.val.cooperative = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = static_cast<unsigned>(block);
  config.stream = static_cast<cudaStream_t>(stream_);
  config.attrs = &cooperative;
  config.numAttrs = 1;
  Check(cudaLaunchKernelEx(&config, Kernel<Body>, Team(plan, partials), body));
}

template struct Kernels<CudaDevice, float>;
template struct Kernels<CudaDevice, double>;

}  // namespace qdq
