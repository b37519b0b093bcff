// Ends a test program at its first CUDA error.

#ifndef KERAS_QDQ_TESTS_CUDA_CHECK_H_
#define KERAS_QDQ_TESTS_CUDA_CHECK_H_

#include <cuda_runtime.h>

#include <cstdio>
#include <cstdlib>

#include "kernels/cuda_device.h"
#include "kernels/kernels.h"

namespace qdq {

extern template struct Kernels<CudaDevice, float>;
extern template struct Kernels<CudaDevice, double>;

inline void Check(const char* error) {
  if (!error) return;
  std::printf("CUDA error: %s\n", error);
  std::exit(1);
}

inline void Check(cudaError_t status) {
  Check(status == cudaSuccess ? nullptr : cudaGetErrorString(status));
}

inline void Check(const CudaDevice& device) {
  Check(device.out_of_memory() ? "out of scratch memory" : device.error());
}

}  // namespace qdq

#endif  // KERAS_QDQ_TESTS_CUDA_CHECK_H_
