// The CPU as a Device (see kernels-inl.h). It cuts a pass into units of work for its threads.

#ifndef KERAS_QDQ_KERNELS_CPU_DEVICE_H_
#define KERAS_QDQ_KERNELS_CPU_DEVICE_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <utility>
#include <vector>

#include "kernels/types.h"

namespace qdq {

// The name of the instruction set that the loops use on this CPU.
const char* SimdTarget();

// Uninitialized memory for one thread's share of an op. It starts on a cache line.
template <class T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : values_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(values_, kAlignment); }

  T* get() const { return values_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* values_;
};

class CpuDevice {
 public:
  // Runs a closure on another thread, at some later time.
  using Schedule = std::function<void(std::function<void()>)>;

  CpuDevice(int threads, Schedule schedule) : threads_(threads), schedule_(std::move(schedule)) {}

  // False once memory has run out. From then on the device does nothing.
  bool ok() const { return ok_; }

  template <class T>
  T* Allocate(int64_t count) {
    return static_cast<T*>(AllocateBytes(count * sizeof(T)));
  }

  void Clear(void* memory, size_t bytes) { std::fill_n(static_cast<char*>(memory), bytes, 0); }

  struct Team {
    template <class F>
    bool Any(int64_t count, F f) {
      bool found = false;
      for (int64_t i = 0; i < count; ++i) found |= f(i);
      return found;
    }

    template <class F>
    void ForEach(int64_t count, F f) {
      if (!device.ok_) return;
      for (int64_t i = 0; i < count; ++i) f(i);
    }

    // Applies a pass to every element. The units depend only on the layout and are merged in order,
    // so sums do not depend on the number of threads.
    template <class P, template <class> class Channel, class R>
    void Sweep(P pass, const Channel<R>* channels, Totals totals = {});

    CpuDevice& device;
    const Tensors& tensors;
  };

  template <class R, class Body>
  void Run(const Tensors& tensors, Body body) {
    Team team{*this, tensors};
    body(team);
  }

  // Calls work(begin, end), in parallel, on ranges that together cover `units`. `elements` is the
  // total amount of work, and limits the number of threads.
  void Share(int64_t units, int64_t elements, const std::function<void(int64_t, int64_t)>& work);

 private:
  void* AllocateBytes(size_t bytes);

  template <class P, class R>
  void SweepRuns(P pass, const Tensors& tensors, const R* channels, Totals totals);
  template <class P, class R>
  void SweepRows(P pass, const Tensors& tensors, const R* channels, Totals totals);

  int threads_;
  Schedule schedule_;
  bool ok_ = true;
  std::vector<std::unique_ptr<std::byte[]>> scratch_;
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_CPU_DEVICE_H_
