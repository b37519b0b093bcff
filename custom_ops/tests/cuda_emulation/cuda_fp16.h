// CUDA's 16-bit floats, on the host.

#ifndef KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_FP16_H_
#define KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_FP16_H_

#include "kernels/scalar.h"

template <qdq::Storage kStorage>
struct EmulatedHalf {
  EmulatedHalf() = default;
  explicit EmulatedHalf(float value) { qdq::scalar::Write(kStorage, &bits, 0, value); }
  explicit operator float() const { return qdq::scalar::Read<float>(kStorage, &bits, 0); }

  uint16_t bits;
};

using __half = EmulatedHalf<qdq::Storage::kFloat16>;
using __nv_bfloat16 = EmulatedHalf<qdq::Storage::kBfloat16>;

#endif  // KERAS_QDQ_TESTS_CUDA_EMULATION_CUDA_FP16_H_
