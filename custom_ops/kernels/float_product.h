// A product of float matrices, for the time steps of a recurrent layer. On the CPU only.
//
// TensorFlow's MatMul hands even small products to its thread pool, and the handoff takes longer
// than the product.

#ifndef KERAS_QDQ_KERNELS_FLOAT_PRODUCT_H_
#define KERAS_QDQ_KERNELS_FLOAT_PRODUCT_H_

#include <cstdint>

#include "kernels/cpu_device.h"

namespace qdq {

struct Matrix {
  const float* values;
  int64_t rows, columns, row_stride, column_stride;

  Matrix Transposed() const { return {values, columns, rows, column_stride, row_stride}; }
};

// Writes the product of `a` and `b` to `out`, as `a.rows` rows of `b.columns` values.
void MultiplyFloats(CpuDevice& device, const Matrix& a, const Matrix& b, float* out);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_FLOAT_PRODUCT_H_
