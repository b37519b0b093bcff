// The TensorFlow kernel of KerasQdqRescale, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_RESCALE_KERNEL_H_
#define KERAS_QDQ_TENSORFLOW_RESCALE_KERNEL_H_

#include <algorithm>
#include <string>
#include <vector>

#include "kernels/cpu_device.h"
#include "kernels/rescale.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

template <class T>
struct RescaleOp {
  Rounding rounding = Rounding::kFloat;

  absl::Status Read(tf::OpKernelConstruction* op) {
    std::string name;
    TF_RETURN_IF_ERROR(op->GetAttr("rounding", &name));
    if (name != "float") rounding = name == "twice_up" ? Rounding::kTwiceUp : Rounding::kTwiceAway;
    return absl::OkStatus();
  }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    const tf::Tensor& x = context->input(0);
    Tensors tensors{};
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, x, &tensors));
    const int64_t size = x.NumElements(), channels = x.dims() ? x.dim_size(x.dims() - 1) : 1;
    if (size == 0) return absl::OkStatus();

    // Short rows are joined, so that few vectors are left partly empty.
    const int64_t width = RoundUp(256, channels);
    const char* const names[] = {"offset", "multiplier", "shift", "low", "high", "unit"};
    std::vector<double> columns[3];
    for (int i = 0; i < 3; ++i) {
      const tf::Tensor& input = context->input(1 + i);
      if (input.dims()) TF_RETURN_IF_ERROR(CheckShape(names[i], input, {channels}));
      const auto values = input.flat<double>();
      columns[i].resize(width);
      for (int64_t c = 0; c < width; c += values.size()) {
        std::copy_n(values.data(), values.size(), &columns[i][c]);
      }
    }
    const double* scalars[3];
    for (int i = 0; i < 3; ++i) {
      TF_RETURN_IF_ERROR(Elements(names[3 + i], context->input(4 + i), {}, &scalars[i]));
    }

    const RescaleJob job{rounding,          width,       columns[0].data(), columns[1].data(),
                         columns[2].data(), *scalars[0], *scalars[1],       *scalars[2]};
    device.Share(CeilDiv(size, width), size, [&](int64_t begin, int64_t end) {
      const int64_t at = begin * width;
      Rescale(job, static_cast<const T*>(x.data()) + at, static_cast<T*>(tensors.out) + at,
              std::min(end * width, size) - at);
    });
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_RESCALE_KERNEL_H_
