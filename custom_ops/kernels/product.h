// Exact products of integer matrices, whose entries come as floats on a grid. On the CPU only.
// keras_qdq/ops/_products.py is the portable implementation.
//
// Both sides are turned into bytes, which VNNI and NEON multiply four at a time. Other CPUs widen
// them to 16 bits, where nothing saturates. A 16-bit code is split into two planes of bytes.

#ifndef KERAS_QDQ_KERNELS_PRODUCT_H_
#define KERAS_QDQ_KERNELS_PRODUCT_H_

#include <cstdint>
#include <functional>

#include "kernels/cpu_device.h"

namespace qdq {

// The real number of a code is `(code - zero_point) * scale`. Codes are signed.
struct Coding {
  const float* scales;
  bool has_scale_per_column;
  float zero_point;
  int planes;  // 1 for codes of up to 8 bits, and 2 for up to 16.
};

// The right side of a product, in the layout that this CPU reads fastest.
struct Packed {
  int64_t depth, columns;
  int planes;

  // Returns the bytes of one packed matrix, divided by `columns`.
  int64_t BytesPerColumn() const;
};

// Packs `count` matrices that follow one another, each of `depth` rows. `out` is aligned to 64.
void Pack(CpuDevice& device, const float* matrices, int64_t count, const Coding& coding,
          const Packed& layout, int8_t* out);

struct ProductJob {
  int64_t count, rows;
  // Returns one row of one left matrix. It may write the row into `buffer`, and return that.
  std::function<const float*(int64_t matrix, int64_t row, float* buffer)> left;
  Coding left_coding;
  std::function<const int8_t*(int64_t matrix)> right;
  Packed layout;
  bool dequantizes;  // Whether each sum is multiplied by the scales of both sides.
  void* out;         // [count, rows, columns]
  bool is_double;
};

// Sums the products of `code - zero_point`. A NaN makes its whole row or column of results NaN.
void Multiply(CpuDevice& device, const ProductJob& job);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_PRODUCT_H_
