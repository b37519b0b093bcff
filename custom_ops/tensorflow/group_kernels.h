// The TensorFlow kernels of KerasQdqQuantizeGroups and its gradient, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_GROUP_KERNELS_H_
#define KERAS_QDQ_TENSORFLOW_GROUP_KERNELS_H_

#include "kernels/cpu_device.h"
#include "kernels/groups.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

// Both ops start with the inputs x, bounds and enabled.
struct GroupsOp {
  GroupsArgs fixed{};

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("group_size", &fixed.group_size));
    TF_RETURN_IF_ERROR(op->GetAttr("quant_min", &fixed.format.quant_min));
    TF_RETURN_IF_ERROR(op->GetAttr("quant_max", &fixed.format.quant_max));
    TF_RETURN_IF_ERROR(op->GetAttr("symmetric", &fixed.format.symmetric));
    TF_RETURN_IF_ERROR(op->GetAttr("power_of_two", &fixed.format.power_of_two));
    return ReadRoundMode(op, &fixed.format);
  }

  absl::Status ReadInputs(tf::OpKernelContext* context, GroupsArgs* args) const {
    const tf::Tensor& x = context->input(0);
    if (x.dims() != 2 || x.NumElements() == 0) {
      return Invalid("x must be a matrix that is not empty. Received: ", x.shape().DebugString());
    }
    *args = fixed;
    args->x = x.flat<float>().data();
    args->rows = x.dim_size(0);
    args->columns = x.dim_size(1);
    args->group_size = std::min(args->group_size, args->rows);
    const float* enabled;
    TF_RETURN_IF_ERROR(Elements("enabled", context->input(2), {}, &enabled));
    args->enabled = *enabled != 0;
    return Elements("bounds", context->input(1), {2, args->groups(), args->columns}, &args->bounds);
  }
};

struct QuantizeGroupsOp : GroupsOp {
  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    GroupsArgs args;
    TF_RETURN_IF_ERROR(ReadInputs(context, &args));
    Tensors tensors{};
    float *bounds, *scale, *zero_point;
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, context->input(0), &tensors));
    TF_RETURN_IF_ERROR(NewOutput(context, 1, context->input(1).shape(), &bounds));
    TF_RETURN_IF_ERROR(NewOutput(context, 2, {args.groups(), args.columns}, &scale));
    TF_RETURN_IF_ERROR(NewOutput(context, 3, {args.groups(), args.columns}, &zero_point));
    QuantizeGroups(device, args, static_cast<float*>(tensors.out), bounds, scale, zero_point);
    return absl::OkStatus();
  }
};

struct QuantizeGroupsGradOp : GroupsOp {
  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    GroupsArgs args;
    TF_RETURN_IF_ERROR(ReadInputs(context, &args));
    const tf::TensorShape& bounds_shape = context->input(1).shape();
    const float *in_use, *dy;
    TF_RETURN_IF_ERROR(Elements("bounds_in_use", context->input(3), bounds_shape, &in_use));
    TF_RETURN_IF_ERROR(Elements("dy", context->input(4), context->input(0).shape(), &dy));
    Tensors tensors{};
    float* d_bounds;
    TF_RETURN_IF_ERROR(MainOutput(context, {4}, context->input(0), &tensors));
    TF_RETURN_IF_ERROR(NewOutput(context, 1, bounds_shape, &d_bounds));
    QuantizeGroupsGrad(device, args, in_use, dy, static_cast<float*>(tensors.out), d_bounds);
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_GROUP_KERNELS_H_
