// The TensorFlow kernels of KerasQdqPack and KerasQdqProduct, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_PRODUCT_KERNELS_H_
#define KERAS_QDQ_TENSORFLOW_PRODUCT_KERNELS_H_

#include <optional>
#include <vector>

#include "kernels/patches.h"
#include "kernels/product.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/kernel_shape_util.h"
#include "tensorflow/core/framework/op_kernel.h"
#include "tensorflow/core/util/matmul_bcast.h"

namespace qdq {

// The attributes that say how one side of a product is coded.
struct CodingAttrs {
  int planes = 1;
  int64_t code_offset = 0;  // Makes unsigned codes signed.

  absl::Status Read(tf::OpKernelConstruction* op) {
    int64_t low, high;
    TF_RETURN_IF_ERROR(op->GetAttr("quant_min", &low));
    TF_RETURN_IF_ERROR(op->GetAttr("quant_max", &high));
    if (low < -32768 || high > 65535 || low >= high || high - low > 65535) {
      return Invalid("The codes must fit 16 bits. Received: ", low, " to ", high);
    }
    planes = high - low > 255 ? 2 : 1;
    code_offset = (planes > 1 ? -32768 : -128) - low;
    return absl::OkStatus();
  }

  // Reads the scale from input `first`, and the zero point from the next input. All columns must
  // have the same zero point.
  absl::Status ReadGrid(tf::OpKernelContext* context, int first, std::optional<int64_t> columns,
                        Coding* coding) const {
    const bool per_column = columns && context->input(first).dims() > 0;
    const tf::TensorShape shape = per_column ? tf::TensorShape{*columns} : tf::TensorShape{};
    const float *scales, *zero_point;
    TF_RETURN_IF_ERROR(Elements("scale", context->input(first), shape, &scales));
    TF_RETURN_IF_ERROR(Elements("zero_point", context->input(first + 1), shape, &zero_point));
    *coding = {scales, per_column, (shape.num_elements() ? *zero_point : 0) + code_offset, planes};
    return absl::OkStatus();
  }
};

struct PackOp {
  CodingAttrs attrs;

  absl::Status Read(tf::OpKernelConstruction* op) { return attrs.Read(op); }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    const tf::Tensor& x = context->input(0);
    if (x.dims() < 2) return Invalid("x must have two axes or more. Received: ", x.dims());
    const Packed layout{x.dim_size(x.dims() - 2), x.dim_size(x.dims() - 1), attrs.planes};
    Coding coding;
    TF_RETURN_IF_ERROR(attrs.ReadGrid(context, 1, layout.columns, &coding));
    tf::TensorShape shape = x.shape();
    shape.RemoveLastDims(2);
    const int64_t count = shape.num_elements();
    TF_RETURN_IF_ERROR(shape.AppendShapeWithStatus({layout.columns, layout.BytesPerColumn()}));
    int8_t* out = nullptr;
    TF_RETURN_IF_ERROR(NewOutput(context, 0, shape, &out));
    Pack(device, static_cast<const float*>(x.data()), count, coding, layout, out);
    return absl::OkStatus();
  }
};

struct ProductOp {
  CodingAttrs attrs;
  bool is_right_wide = false;
  std::vector<int64_t> window, strides, dilations;
  tf::Padding padding;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("is_right_wide", &is_right_wide));
    TF_RETURN_IF_ERROR(op->GetAttr("window", &window));
    TF_RETURN_IF_ERROR(op->GetAttr("strides", &strides));
    TF_RETURN_IF_ERROR(op->GetAttr("dilations", &dilations));
    TF_RETURN_IF_ERROR(op->GetAttr("padding", &padding));
    if (window.size() > 3 || strides.size() != window.size() || dilations.size() != window.size()) {
      return Invalid("window, strides and dilations must have the same length, of at most 3");
    }
    for (const int64_t size : window) {
      if (size < 1 || size > 1 << 20) return Invalid("A window's size is out of range: ", size);
    }
    return attrs.Read(op);
  }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    const tf::Tensor &x = context->input(0), &packed = context->input(3);
    if (x.dims() < 1 + (packed.dims() > 2) || packed.dims() < 2) {
      return Invalid("x or packed has too few axes");
    }
    ProductJob job{};
    TF_RETURN_IF_ERROR(attrs.ReadGrid(context, 1, std::nullopt, &job.left_coding));
    job.layout = {x.dim_size(x.dims() - 1), packed.dim_size(packed.dims() - 2), 1 + is_right_wide};
    tf::TensorShape shape;  // The shape of the result, without its last axis.
    if (!window.empty()) {
      TF_RETURN_IF_ERROR(Convolve(x, packed, &job, &shape));
    } else {
      TF_RETURN_IF_ERROR(MultiplyMatrices(x, packed, &job, &shape));
    }
    if (packed.dim_size(packed.dims() - 1) != job.layout.BytesPerColumn()) {
      return Invalid("The right side was not packed for sums of ", job.layout.depth, " products");
    }
    tf::Tensor* out;
    TF_RETURN_IF_ERROR(shape.AddDimWithStatus(job.layout.columns));
    TF_RETURN_IF_ERROR(context->allocate_output(0, shape, &out));
    job.out = out->data();
    job.is_double = out->dtype() == tf::DT_DOUBLE;
    if (out->NumElements() > 0) Multiply(device, job);
    return absl::OkStatus();
  }

 private:
  // The leading axes broadcast, as in `tf.matmul`.
  static absl::Status MultiplyMatrices(const tf::Tensor& x, const tf::Tensor& packed,
                                       ProductJob* job, tf::TensorShape* shape) {
    const auto* left = static_cast<const float*>(x.data());
    const auto* right = static_cast<const int8_t*>(packed.data());
    const int64_t depth = job->layout.depth;
    if (packed.dims() == 2) {
      *shape = x.shape();
      shape->RemoveLastDims(1);
      job->count = 1;
      job->rows = shape->num_elements();
      job->left = [=](int64_t, int64_t row, float*) { return left + row * depth; };
      job->right = [=](int64_t) { return right; };
      return absl::OkStatus();
    }
    const auto pairs =
        std::make_shared<tf::MatMulBCast>(x.shape().dim_sizes(), packed.shape().dim_sizes());
    if (!pairs->IsValid()) return Invalid("The leading axes of the two sides do not broadcast");
    const bool repeats = pairs->IsBroadcastingRequired();
    const int64_t rows = job->rows = x.dim_size(x.dims() - 2);
    const int64_t bytes = job->layout.columns * packed.dim_size(packed.dims() - 1);
    job->count = pairs->output_batch_size();
    job->left = [=](int64_t matrix, int64_t row, float*) {
      return left + ((repeats ? pairs->x_batch_indices()[matrix] : matrix) * rows + row) * depth;
    };
    job->right = [=](int64_t matrix) {
      return right + (repeats ? pairs->y_batch_indices()[matrix] : matrix) * bytes;
    };
    *shape = pairs->output_batch_shape();
    return shape->AddDimWithStatus(rows);
  }

  absl::Status Convolve(const tf::Tensor& x, const tf::Tensor& packed, ProductJob* job,
                        tf::TensorShape* shape) const {
    const int rank = window.size();
    if (x.dims() != rank + 2 || packed.dims() != 2) {
      return Invalid("This convolution needs an input with ", rank + 2, " axes, and one kernel");
    }
    Patches patches{{}, job->layout.depth};
    *shape = {x.dim_size(0)};
    for (int i = 0; i < rank; ++i) {
      WindowAxis& axis = patches.axes[3 - rank + i];
      axis = {x.dim_size(1 + i), window[i], strides[i], dilations[i]};
      int64_t padding_after;
      TF_RETURN_IF_ERROR(tf::GetWindowedOutputSizeVerbose(axis.size, axis.window, axis.dilation,
                                                          axis.stride, padding, &axis.positions,
                                                          &axis.padding_before, &padding_after));
      TF_RETURN_IF_ERROR(shape->AddDimWithStatus(axis.positions));
      job->layout.depth *= axis.window;
    }
    job->count = 1;
    job->rows = shape->num_elements();
    job->left = [patches, x = static_cast<const float*>(x.data())](int64_t, int64_t row,
                                                                   float* buffer) {
      patches.Copy(x, row, buffer);
      return buffer;
    };
    job->right = [right = static_cast<const int8_t*>(packed.data())](int64_t) { return right; };
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_PRODUCT_KERNELS_H_
