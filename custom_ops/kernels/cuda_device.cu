// Every kernel strides over its work, so any number of blocks is correct. Threads share nothing
// but a warp's shuffles.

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
constexpr int64_t kMaxBlocks = 1 << 14;
constexpr int kPack = 4;                     // Elements in one vector load.
constexpr int64_t kPieceSize = 2048;         // Elements that a warp takes at a time.
constexpr int64_t kColumnThreads = 1 << 17;  // Enough to fill a large GPU.
constexpr int64_t kFoldSize = 1024;          // Partial results that a warp merges at a time.

__device__ int64_t Thread() { return int64_t{blockIdx.x} * kBlock + threadIdx.x; }
__device__ int64_t Threads() { return int64_t{gridDim.x} * kBlock; }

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

// Applies the pass to `kSize` adjacent elements, which have `kChannels` channels: 1, or one each.
template <int kSize, int kChannels, class P, class R>
__device__ void ApplyToPack(P pass, const Tensors& tensors, int64_t index,
                            const ChannelOf<P, R>* channels, Pair<R>* totals) {
  const Pack<R, kSize> x = Load<R, kSize>(tensors.storage, tensors.x, index);
  Pack<R, kSize> dy = x, out;
  if constexpr (P::reads_gradient) dy = Load<R, kSize>(tensors.storage, tensors.dy, index);
  for (int k = 0; k < kSize; ++k) {
    out.at[k] =
        scalar::Apply(pass, channels[k % kChannels], x.at[k], dy.at[k], totals[k % kChannels]);
  }
  if constexpr (P::writes) Store(tensors.storage, tensors.out, index, out);
}

// Leaves the merger of the warp's values in its first lane. All lanes must call it.
template <Reduction kKind, class R>
__device__ void MergeWarp(Pair<R>& total) {
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const R first = __shfl_down_sync(~0u, total.first, distance);
    const R second = __shfl_down_sync(~0u, total.second, distance);
    scalar::Merge<kKind>(total, {first, second});
  }
}

// For a long `inner`: a warp takes a piece of one channel's run. `partials` is
// [outer, channels, pieces]. `packed` says that every piece starts on a vector boundary.
template <class P, class R>
__global__ void RunsKernel(P pass, Tensors tensors, const ChannelOf<P, R>* channels, bool packed,
                           Pair<R>* partials, const bool* gate) {
  if (gate && !*gate) return;
  const Layout layout = tensors.layout;
  const int64_t pieces = CeilDiv(layout.inner, kPieceSize), lane = threadIdx.x % kWarp;
  const int64_t units = layout.outer * layout.channels * pieces;
  for (int64_t unit = Thread() / kWarp; unit < units; unit += Threads() / kWarp) {
    const int64_t run = unit / pieces, offset = unit % pieces * kPieceSize;
    const int64_t begin = run * layout.inner + offset;
    const int64_t size = scalar::AtMost(layout.inner - offset, +kPieceSize);
    const int64_t in_packs = packed ? size / kPack * kPack : 0;
    const ChannelOf<P, R> channel = channels[run % layout.channels];
    Pair<R> total = Neutral<P::reduction, R>();
    for (int64_t i = lane * kPack; i < in_packs; i += kWarp * kPack) {
      ApplyToPack<kPack, 1>(pass, tensors, begin + i, &channel, &total);
    }
    for (int64_t i = in_packs + lane; i < size; i += kWarp) {
      ApplyToPack<1, 1>(pass, tensors, begin + i, &channel, &total);
    }
    if constexpr (P::reduces) {
      MergeWarp<P::reduction>(total);
      if (lane == 0) partials[unit] = total;
    }
  }
}

// For a short `inner`: a thread takes `kSize` columns of every `bands`-th row, so that its channels
// stay in registers while a warp reads adjacent memory. `partials` is [bands, channels, inner].
template <class P, class R, int kSize>
__global__ void ColumnsKernel(P pass, Tensors tensors, const ChannelOf<P, R>* channels,
                              int64_t bands, Pair<R>* partials, const bool* gate) {
  if (gate && !*gate) return;
  const Layout layout = tensors.layout;
  const int64_t width = layout.channels * layout.inner, stride = bands * width;
  for (int64_t start = Thread() * kSize; start < stride; start += Threads() * kSize) {
    ChannelOf<P, R> mine[kSize];
    Pair<R> totals[kSize];
    for (int k = 0; k < kSize; ++k) {
      mine[k] = channels[(start + k) % width / layout.inner];
      totals[k] = Neutral<P::reduction, R>();
    }
    for (int64_t i = start; i < layout.size(); i += stride) {
      ApplyToPack<kSize, kSize>(pass, tensors, i, mine, totals);
    }
    if constexpr (P::reduces) {
      for (int k = 0; k < kSize; ++k) partials[start + k] = totals[k];
    }
  }
}

// Merges `partials`, of the given layout, into `merged`, which is [channels, chunks].
template <Reduction kKind, class R>
__global__ void FoldKernel(const Pair<R>* partials, Layout layout, int64_t chunks,
                           Pair<double>* merged, const bool* gate) {
  if (gate && !*gate) return;
  const int64_t count = layout.outer * layout.inner, lane = threadIdx.x % kWarp;
  for (int64_t unit = Thread() / kWarp; unit < layout.channels * chunks;
       unit += Threads() / kWarp) {
    const int64_t channel = unit / chunks, chunk = unit % chunks;
    Pair<double> total = Neutral<kKind, double>();
    for (int64_t i = chunk * kWarp + lane; i < count; i += chunks * kWarp) {
      const int64_t run = i / layout.inner * layout.channels + channel;
      scalar::MergeWider<kKind>(total, partials[run * layout.inner + i % layout.inner]);
    }
    MergeWarp<kKind>(total);
    if (lane == 0) merged[unit] = total;
  }
}

template <class F>
__global__ void ForEachKernel(int64_t count, F f) {
  for (int64_t i = Thread(); i < count; i += Threads()) f(i);
}

template <class R>
bool AllowsPacks(const Tensors& tensors) {
  const auto address = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return (address(tensors.x) | address(tensors.dy) | address(tensors.out)) %
             sizeof(Pack<R, kPack>) ==
         0;
}

}  // namespace

bool CudaDevice::DriverIsRecentEnough() {
  int driver = 0;
  return cudaDriverGetVersion(&driver) == cudaSuccess && driver >= CUDART_VERSION;
}

void CudaDevice::Clear(void* memory, size_t bytes) {
  if (!ok() || bytes == 0) return;
  const cudaError_t status = cudaMemsetAsync(memory, 0, bytes, static_cast<cudaStream_t>(stream_));
  if (status != cudaSuccess) error_ = cudaGetErrorString(status);
}

template <class... Args>
void CudaDevice::Launch(void (*kernel)(Args...), int64_t threads, Args... args) {
  if (!ok() || threads == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(std::min(CeilDiv(threads, kBlock), kMaxBlocks));
  config.blockDim = kBlock;
  config.stream = static_cast<cudaStream_t>(stream_);
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, args...);
  if (status != cudaSuccess) error_ = cudaGetErrorString(status);
}

template <class F>
void CudaDevice::ForEach(int64_t count, F f) {
  Launch(ForEachKernel<F>, count, count, f);
}

template <Reduction kKind, class R>
void CudaDevice::Fold(const Pair<R>* partials, Layout layout, Totals totals, const bool* gate) {
  if (totals.count == 1) layout = {1, 1, layout.size()};
  const int64_t chunks = std::max<int64_t>(1, CeilDiv(layout.outer * layout.inner, kFoldSize));
  Pair<double>* merged =
      chunks == 1 ? totals.values : Allocate<Pair<double>>(totals.count * chunks);
  Launch(FoldKernel<kKind, R>, totals.count * chunks * kWarp, partials, layout, chunks, merged,
         gate);
  if (chunks > 1) Fold<kKind, double>(merged, {1, totals.count, chunks}, totals, gate);
}

template <class P, template <class> class Channel, class R>
void CudaDevice::Sweep(P pass, const Tensors& given, const Channel<R>* channels, Totals totals,
                       const bool* gate) {
  Tensors tensors = given;
  Layout& layout = tensors.layout;
  if (layout.channels == 1) layout = {1, 1, layout.size()};
  Layout partial_layout{0, layout.channels, 1};
  Pair<R>* partials = nullptr;

  if (layout.size() > 0 && (layout.channels == 1 || layout.inner >= kWarp)) {
    partial_layout = {layout.outer, layout.channels, CeilDiv(layout.inner, kPieceSize)};
    if constexpr (P::reduces) partials = Allocate<Pair<R>>(partial_layout.size());
    const bool packed =
        AllowsPacks<R>(tensors) && (layout.channels == 1 || layout.inner % kPack == 0);
    Launch(RunsKernel<P, R>, partial_layout.size() * kWarp, pass, tensors, channels, packed,
           partials, gate);
  } else if (layout.size() > 0) {
    const int64_t width = layout.channels * layout.inner;
    const bool packed = AllowsPacks<R>(tensors) && width % kPack == 0;
    const int64_t threads_per_row = packed ? width / kPack : width;
    // At least 8 rows a thread, to pay for loading its channels.
    const int64_t bands =
        std::min(CeilDiv(layout.outer, 8), CeilDiv(kColumnThreads, threads_per_row));
    partial_layout = {bands, layout.channels, layout.inner};
    if constexpr (P::reduces) partials = Allocate<Pair<R>>(partial_layout.size());
    Launch(packed ? ColumnsKernel<P, R, kPack> : ColumnsKernel<P, R, 1>, bands * threads_per_row,
           pass, tensors, channels, bands, partials, gate);
  }
  if constexpr (P::reduces) Fold<P::reduction, R>(partials, partial_layout, totals, gate);
}

template struct Kernels<CudaDevice, float>;
template struct Kernels<CudaDevice, double>;

}  // namespace qdq
