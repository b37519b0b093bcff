// An NVIDIA GPU as a Device (see kernels-inl.h). It only enqueues work, and never waits for it.
//
// This header needs no CUDA toolkit, so that it can sit beside TensorFlow's own copy of another.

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

  // Whether the installed driver supports the CUDA release that the kernels were compiled with.
  static bool DriverIsRecentEnough();

  // False once memory has run out or a launch has failed. From then on the device does nothing.
  bool ok() const { return !out_of_memory_ && !error_; }
  bool out_of_memory() const { return out_of_memory_; }
  const char* error() const { return error_; }

  template <class T>
  T* Allocate(int64_t count) {
    void* memory = ok() ? allocator_((count > 0 ? count : 1) * sizeof(T)) : nullptr;
    if (ok() && !memory) out_of_memory_ = true;
    return static_cast<T*>(memory);
  }

  void Clear(void* memory, size_t bytes);

  template <class F>
  void ForEach(int64_t count, F f);

  // Uses no atomics: the order of a sum depends only on the layout and the buffers' alignment.
  template <class P, template <class> class Channel, class R>
  void Sweep(P pass, const Tensors& tensors, const Channel<R>* channels, Totals totals = {},
             const bool* gate = nullptr);

 private:
  template <class... Args>
  void Launch(void (*kernel)(Args...), int64_t threads, Args... args);

  template <Reduction kKind, class R>
  void Fold(const Pair<R>* partials, Layout layout, Totals totals, const bool* gate);

  void* stream_;
  Allocator allocator_;
  bool out_of_memory_ = false;
  const char* error_ = nullptr;
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_CUDA_DEVICE_H_
