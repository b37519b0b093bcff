// The TensorFlow kernel of KerasQdqLookUp, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_LOOK_UP_KERNEL_H_
#define KERAS_QDQ_TENSORFLOW_LOOK_UP_KERNEL_H_

#include <algorithm>

#include "kernels/cpu_device.h"
#include "kernels/look_up.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

struct LookUpOp {
  absl::Status Read(tf::OpKernelConstruction*) { return absl::OkStatus(); }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    const tf::Tensor &x = context->input(0), &entries = context->input(1);
    if (entries.dims() != 1 || entries.NumElements() < 1 || entries.NumElements() > 1 << 16) {
      return Invalid("table must be a vector of 1 to 65536 entries. Received: ",
                     entries.shape().DebugString());
    }
    const float *scale, *first;
    TF_RETURN_IF_ERROR(Elements("scale", context->input(2), {}, &scale));
    TF_RETURN_IF_ERROR(Elements("first", context->input(3), {}, &first));
    Tensors tensors{};
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, x, &tensors));
    const Table table{entries.flat<float>().data(), static_cast<int32_t>(entries.NumElements()),
                      *scale, *first};
    constexpr int64_t kUnit = 1 << 12;
    const int64_t size = x.NumElements();
    device.Share(CeilDiv(size, kUnit), size, [&](int64_t begin, int64_t end) {
      const int64_t at = begin * kUnit;
      LookUp(table, x.flat<float>().data() + at, static_cast<float*>(tensors.out) + at,
             std::min(end * kUnit, size) - at);
    });
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_LOOK_UP_KERNEL_H_
