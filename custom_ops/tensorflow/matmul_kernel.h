// The TensorFlow kernel of KerasQdqMatMul, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_MATMUL_KERNEL_H_
#define KERAS_QDQ_TENSORFLOW_MATMUL_KERNEL_H_

#include <algorithm>

#include "kernels/float_product.h"
#include "kernels/product.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/product_kernels.h"

namespace qdq {

struct MatMulOp {
  // With fewer rows, packing the right side costs more time than multiplying bytes saves.
  static constexpr int64_t kFewestRowsForBytes = 64;

  bool transposes_a = false, transposes_b = false;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("transpose_a", &transposes_a));
    TF_RETURN_IF_ERROR(op->GetAttr("transpose_b", &transposes_b));
    const bool takes_grids = op->num_inputs() == 6 && !transposes_a && !transposes_b;
    if (op->num_inputs() == 2 || takes_grids) return absl::OkStatus();
    return Invalid("grids must be empty, or four tensors with no side transposed");
  }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    const tf::Tensor &left = context->input(0), &right = context->input(1);
    if (right.dims() != 2 || left.dims() < 1 || (transposes_a && left.dims() != 2)) {
      return Invalid("The sides must be matrices. Received: ", left.shape().DebugString(), " and ",
                     right.shape().DebugString());
    }
    const Matrix a = AsMatrix(left, transposes_a), b = AsMatrix(right, transposes_b);
    if (a.columns != b.rows) return Invalid("The inner sizes differ: ", a.columns, " and ", b.rows);
    tf::TensorShape shape = transposes_a ? tf::TensorShape{a.rows, 1} : left.shape();
    TF_RETURN_IF_ERROR(shape.SetDimWithStatus(shape.dims() - 1, b.columns));
    float* out = nullptr;
    TF_RETURN_IF_ERROR(NewOutput(context, 0, shape, &out));
    if (shape.num_elements() == 0) return absl::OkStatus();

    if (context->num_inputs() > 2 && a.rows >= kFewestRowsForBytes) {
      Coding codings[2];
      TF_RETURN_IF_ERROR(CodingAttrs().ReadGrid(context, 2, std::nullopt, &codings[0]));
      TF_RETURN_IF_ERROR(CodingAttrs().ReadGrid(context, 4, b.columns, &codings[1]));
      if (IsRounding(codings[0], 1) && IsRounding(codings[1], context->input(4).NumElements())) {
        MultiplyBytes(device, a, codings[0], b, codings[1], out);
        return absl::OkStatus();
      }
    }
    MultiplyFloats(device, a, b, out);
    return absl::OkStatus();
  }

 private:
  static Matrix AsMatrix(const tf::Tensor& x, bool transposes) {
    const auto flat = x.flat_inner_dims<float>();
    const Matrix stored{flat.data(), flat.dimension(0), flat.dimension(1), flat.dimension(1), 1};
    return transposes ? stored.Transposed() : stored;
  }

  // Returns whether all scales are positive. A quantizer that passes floats through has scale 0.
  static bool IsRounding(const Coding& coding, int64_t count) {
    return std::all_of(coding.scales, coding.scales + count, [](float scale) { return scale > 0; });
  }

  static void MultiplyBytes(CpuDevice& device, const Matrix& a, const Coding& a_coding,
                            const Matrix& b, const Coding& b_coding, float* out) {
    const Packed layout{b.rows, b.columns, 1};
    int8_t* packed = device.Allocate<int8_t>(b.columns * layout.BytesPerColumn());
    if (!device.ok()) return;
    Pack(device, b.values, 1, b_coding, layout, packed);
    const auto left = [&](int64_t, int64_t row, float*) { return a.values + row * a.columns; };
    const auto right = [&](int64_t) { return packed; };
    Multiply(device, {1, a.rows, left, a_coding, right, layout, /*dequantizes=*/true, out, false});
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_MATMUL_KERNEL_H_
