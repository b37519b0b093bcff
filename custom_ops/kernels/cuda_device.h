// An NVIDIA GPU as a Device (see kernels-inl.h). It only enqueues work, and never waits for it.
//
// This header includes nothing from the CUDA toolkit, so it can be used together with TensorFlow's
// copy of a different toolkit.

#ifndef KERAS_QDQ_KERNELS_CUDA_DEVICE_H_
#define KERAS_QDQ_KERNELS_CUDA_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <utility>

#include "kernels/types.h"

namespace qdq {

class CudaDevice {
 public:
  // Returns aligned GPU memory that stays valid for the work enqueued so far, or null.
  using Allocator = std::function<void*(size_t bytes)>;

  CudaDevice(void* stream, Allocator allocator)
      : stream_(stream), allocator_(std::move(allocator)) {}

  // False once memory has run out or a launch has failed. From then on the device does nothing.
  bool ok() const { return !out_of_memory_ && !error_; }
  bool out_of_memory() const { return out_of_memory_; }
  const char* error() const { return error_; }

  template <class T>
  T* Allocate(int64_t count) {
    if (!ok() || count == 0) return nullptr;
    void* memory = allocator_(count * sizeof(T));
    out_of_memory_ = !memory;
    return static_cast<T*>(memory);
  }

  void Clear(void* memory, size_t bytes);

  class Team;

  // Runs `body` in one launch. There are no atomics: the order of a sum depends only on the layout,
  // the buffers' alignment and the model of the GPU.
  template <class R, class Body>
  void Run(const Tensors& tensors, Body body);

 private:
  // Records the first error. `status` is a cudaError_t, a type that this header does not include.
  void Check(int status);

  void* stream_;
  Allocator allocator_;
  bool out_of_memory_ = false;
  const char* error_ = nullptr;
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_CUDA_DEVICE_H_
