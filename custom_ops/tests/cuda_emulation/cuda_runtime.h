// Just enough of CUDA to run our kernels' source on a CPU, one thread after another. It checks
// their indexing, alignment and reductions; it says nothing about nvcc's code, a driver or a GPU.
//
// Our threads share data only by shuffling it down. So a warp's lanes run from last to first, and
// each finds what the higher ones offered in a log.

#ifndef KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_
#define KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#define __device__
#define __global__
#define CUDART_VERSION 0

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation };
enum cudaMemcpyKind { cudaMemcpyDeviceToDevice };
using cudaStream_t = struct Stream*;

struct cudaLaunchConfig_t {
  unsigned gridDim, blockDim;
  cudaStream_t stream;
};

struct Index {
  unsigned x;
};
inline Index gridDim, blockIdx, threadIdx;
inline std::vector<double> shuffle_log[32];

template <class T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  shuffle_log[lane].push_back(value);
  if (lane + distance >= 32) return value;
  return static_cast<T>(shuffle_log[lane + distance].at(shuffle_log[lane].size() - 1));
}

// Runs at most three blocks, so that the kernels' strides over their work are tested too.
template <class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args...),
                               Args... args) {
  gridDim.x = std::min(config->gridDim, 3u);
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (threadIdx.x = config->blockDim; threadIdx.x-- > 0;) {
      shuffle_log[threadIdx.x % 32].clear();
      kernel(args...);
    }
  }
  return cudaSuccess;
}

inline cudaError_t cudaMallocManaged(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  return std::memset(memory, value, bytes), cudaSuccess;
}
inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind) {
  return std::memcpy(to, from, bytes), cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) { return *version = 0, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "out of memory"; }

#endif  // KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_
