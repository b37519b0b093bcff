// The plainest possible Device (see kernels/kernels-inl.h), for the fast ones to be compared with.

#ifndef KERAS_QDQ_TESTS_REFERENCE_DEVICE_H_
#define KERAS_QDQ_TESTS_REFERENCE_DEVICE_H_

#include <algorithm>
#include <memory>
#include <vector>

#include "kernels/kernels-inl.h"
#include "kernels/scalar.h"

namespace qdq {

class ReferenceDevice {
 public:
  bool ok() const { return true; }

  template <class T>
  T* Allocate(int64_t count) {
    return reinterpret_cast<T*>(scratch_.emplace_back(new char[count * sizeof(T)]).get());
  }

  struct Team {
    template <class F>
    bool Any(int64_t count, F f) {
      bool found = false;
      for (int64_t i = 0; i < count; ++i) found |= f(i);
      return found;
    }

    template <class F>
    void ForEach(int64_t count, F f) {
      for (int64_t i = 0; i < count; ++i) f(i);
    }

    template <class P, template <class> class Channel, class R>
    void Sweep(P pass, const Channel<R>* channels, Totals totals = {}) {
      std::fill_n(totals.values, totals.count, Neutral<P::reduction, double>());
      for (int64_t i = 0; i < tensors.layout.size(); ++i) {
        const int64_t c = i / tensors.layout.inner % tensors.layout.channels;
        const R x = scalar::Read<R>(tensors.storage, tensors.x, i);
        const R dy = P::reads_gradient ? scalar::Read<R>(tensors.storage, tensors.dy, i) : 0;
        Pair<R> part = Neutral<P::reduction, R>();
        const R result = scalar::Apply(pass, channels[c], x, dy, part);
        if (P::writes) scalar::Write(tensors.storage, tensors.out, i, result);
        if (P::reduces) scalar::MergeWider<P::reduction>(totals.values[c % totals.count], part);
      }
    }

    const Tensors& tensors;
  };

  template <class R, class Body>
  void Run(const Tensors& tensors, Body body) {
    Team team{tensors};
    body(team);
  }

 private:
  std::vector<std::unique_ptr<char[]>> scratch_;
};

}  // namespace qdq

#endif  // KERAS_QDQ_TESTS_REFERENCE_DEVICE_H_
