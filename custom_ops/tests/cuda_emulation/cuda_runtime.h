// Just enough of CUDA to run our kernels' source on a CPU, one thread after another. It checks
// their indexing, alignment and reductions; it says nothing about nvcc's code, a driver or a GPU.
//
// Each thread is a coroutine that runs until the grid's next barrier. Between two barriers, our
// threads share data only by shuffling it down. So threads run from last to first, and a lane finds
// what the higher ones offered in a log.

#ifndef KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_
#define KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_

#include <ucontext.h>

#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define QDQ_EMULATED_CUDA
#define __device__
#define __global__
#define __launch_bounds__(...)

enum cudaError_t { cudaSuccess, cudaErrorMemoryAllocation, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
enum cudaLaunchAttributeID { cudaLaunchAttributeCooperative };
using cudaStream_t = struct Stream*;

struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int cooperative;
  } val;
};

struct cudaLaunchConfig_t {
  unsigned gridDim, blockDim;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

struct Index {
  unsigned x;
};
inline Index gridDim, blockDim, blockIdx, threadIdx;
inline std::vector<double> shuffle_log[32];

namespace emulation {

// A GPU so small that the kernels' strides over their work are tested too.
inline int multiprocessors = 2, blocks_per_multiprocessor = 1;
inline bool runs_kernels = true;
inline std::vector<unsigned> launches;  // The blocks of each.

struct Thread {
  ucontext_t context;
  alignas(64) char stack[32 << 10];
};
inline ucontext_t scheduler, *running;
inline std::function<void()> kernel;
inline unsigned finished;

inline void Barrier() { swapcontext(running, &scheduler); }

// False if a barrier was not reached by all threads, which would hang a GPU.
inline bool RunGrid() {
  static std::vector<Thread> threads(multiprocessors * blocks_per_multiprocessor * 1024);
  const unsigned count = gridDim.x * blockDim.x;
  for (unsigned t = 0; t < count; ++t) {
    ucontext_t& context = threads.at(t).context;
    getcontext(&context);
    context.uc_stack = {threads[t].stack, 0, sizeof threads[t].stack};
    context.uc_link = &scheduler;
    makecontext(&context, [] { kernel(), ++finished; }, 0);
    context.uc_stack = {};  // Or AddressSanitizer would wipe its map of the stack at each switch.
  }
  for (finished = 0; finished == 0;) {
    for (unsigned t = count; t-- > 0;) {
      blockIdx.x = t / blockDim.x, threadIdx.x = t % blockDim.x;
      shuffle_log[t % 32].clear();
      swapcontext(&scheduler, running = &threads[t].context);
    }
  }
  return finished == count;
}

}  // namespace emulation

template <class T>
T __shfl_down_sync(unsigned, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  shuffle_log[lane].push_back(value);
  if (lane + distance >= 32) return value;
  return static_cast<T>(shuffle_log[lane + distance].at(shuffle_log[lane].size() - 1));
}

// All blocks reach it, so the grid's barrier stands in for the block's.
inline int __syncthreads_or(int vote) {
  static std::vector<int> votes;
  votes.assign(gridDim.x, 0);
  emulation::Barrier();
  votes[blockIdx.x] |= vote;
  emulation::Barrier();
  const int result = votes[blockIdx.x];
  emulation::Barrier();
  return result;
}

template <class... Args>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Args...),
                               Args... args) {
  using namespace emulation;
  const bool cooperative = config->numAttrs == 1 && config->attrs->val.cooperative;
  const bool fits = int(config->gridDim) <= multiprocessors * blocks_per_multiprocessor;
  if (!cooperative || !fits || config->blockDim % 32) return cudaErrorLaunchFailure;
  launches.push_back(config->gridDim);
  gridDim.x = config->gridDim, blockDim.x = config->blockDim;
  emulation::kernel = [&] { kernel(args...); };
  return !runs_kernels || RunGrid() ? cudaSuccess : cudaErrorLaunchFailure;
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
  return *blocks = emulation::blocks_per_multiprocessor, cudaSuccess;
}
inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = emulation::multiprocessors, cudaSuccess;
}
inline cudaError_t cudaGetDevice(int* gpu) { return *gpu = 0, cudaSuccess; }
inline cudaError_t cudaMallocManaged(void** memory, size_t bytes) {
  return posix_memalign(memory, 256, bytes) == 0 ? cudaSuccess : cudaErrorMemoryAllocation;
}
inline cudaError_t cudaFree(void* memory) { return std::free(memory), cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t) {
  return std::memset(memory, value, bytes), cudaSuccess;
}
inline cudaError_t cudaDeviceSynchronize() { return cudaSuccess; }
inline cudaError_t cudaGetDeviceCount(int* count) { return *count = 1, cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory"
                                            : "invalid launch, or a missed barrier";
}

#endif  // KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_RUNTIME_H_
