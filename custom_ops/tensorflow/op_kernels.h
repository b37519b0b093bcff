// The ops' TensorFlow kernels, for any Backend. A Backend has:
//
//   using Device                     See kernels/kernels-inl.h.
//   Device Open(context)
//   absl::Status Close(device)       Any error that the device met.
//   constexpr bool kOnHost           Whether results can be read without waiting.

#ifndef KERAS_QDQ_TENSORFLOW_OP_KERNELS_H_
#define KERAS_QDQ_TENSORFLOW_OP_KERNELS_H_

#include <cmath>
#include <optional>
#include <string>

#include "kernels/kernels.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

// Lets each op be written as two functions that return a status: Op::Read and Op::Run.
template <class Backend, class Op>
class Kernel : public tf::OpKernel {
 public:
  explicit Kernel(tf::OpKernelConstruction* construction) : OpKernel(construction) {
    OP_REQUIRES_OK(construction, op_.Read(construction));
  }

  void Compute(tf::OpKernelContext* context) override {
    auto device = Backend::Open(context);
    OP_REQUIRES_OK(context, op_.Run(context, device));
    OP_REQUIRES_OK(context, Backend::Close(device));
  }

 private:
  Op op_;
};

template <class Backend, class R>
using KernelsOf = Kernels<typename Backend::Device, R>;

// QuantizeAndDequantize V1 to V4. V1 has its range in attributes, and V3 has num_bits as an input.
template <class Backend, class R>
struct RangeOp {
  RangeArgs fixed;
  std::optional<int64_t> axis;
  int64_t num_bits = 0;
  bool is_signed = true, narrow = false;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("signed_input", &is_signed));
    TF_RETURN_IF_ERROR(op->GetAttr("range_given", &fixed.range_given));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "num_bits", &num_bits));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "narrow_range", &narrow));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "input_min", &fixed.constant_min));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "input_max", &fixed.constant_max));
    TF_RETURN_IF_ERROR(ReadRoundMode(op, &fixed.format));
    return ReadRawAxis(op, &axis);
  }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    const tf::Tensor& x = context->input(0);
    RangeArgs args = fixed;
    Split split;
    TF_RETURN_IF_ERROR(SplitAlong(x, axis, &split));
    args.tensors = split.tensors;
    int64_t bits = num_bits;
    if (context->num_inputs() == 4) {
      const int32_t* value;
      TF_RETURN_IF_ERROR(Elements("num_bits", context->input(3), {}, &value));
      bits = *value;
    }
    TF_RETURN_IF_ERROR(SetBits(bits, is_signed, narrow, &args.format));
    if (args.range_given && context->num_inputs() > 1) {
      TF_RETURN_IF_ERROR(CheckShape("input_min", context->input(1), split.per_channel));
      TF_RETURN_IF_ERROR(CheckShape("input_max", context->input(2), split.per_channel));
      args.min = context->input(1).data();
      args.max = context->input(2).data();
    }
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, x, &args.tensors));
    if (x.NumElements() == 0 && !args.range_given) return absl::OkStatus();

    const auto* grids = KernelsOf<Backend, R>::QuantizeAndDequantize(device, args);
    for (int64_t c = 0; Backend::kOnHost && device.ok() && c < args.tensors.layout.channels; ++c) {
      if (std::isnan(grids[c].step)) {
        return Invalid(
            "The range of channel ", c, " has no grid: it must be finite, with min <= max",
            ", and a signed 1-bit format needs min < 0 and narrow_range=False. Received: [",
            grids[c].low, ", ", grids[c].high, "]");
      }
    }
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct RangeGradOp {
  std::optional<int64_t> axis;

  absl::Status Read(tf::OpKernelConstruction* op) { return ReadRawAxis(op, &axis); }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    const tf::Tensor &dy = context->input(0), &x = context->input(1);
    const tf::Tensor &min = context->input(2), &max = context->input(3);
    Split split;
    TF_RETURN_IF_ERROR(SplitAlong(x, axis, &split));
    TF_RETURN_IF_ERROR(CheckShape("gradients", dy, x.shape()));
    TF_RETURN_IF_ERROR(CheckShape("input_min", min, split.per_channel));
    TF_RETURN_IF_ERROR(CheckShape("input_max", max, split.per_channel));
    split.tensors.dy = dy.data();
    TF_RETURN_IF_ERROR(MainOutput(context, {0, 1}, x, &split.tensors));
    for (int index : {1, 2}) {
      tf::Tensor* zeros;
      TF_RETURN_IF_ERROR(context->allocate_output(index, split.per_channel, &zeros));
      device.Clear(zeros->data(), zeros->TotalBytes());
    }
    KernelsOf<Backend, R>::RangeGrad(device, split.tensors, min.data(), max.data());
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct SnapOp {
  AffineAttrs attrs;
  bool strict = false;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("strict", &strict));
    return attrs.Read(op);
  }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    const tf::Tensor& x = context->input(0);
    Split split;
    TF_RETURN_IF_ERROR(SplitAlong(x, attrs.axis, &split));
    SnapArgs<R> args{split.tensors, attrs.format, nullptr, nullptr, strict};
    TF_RETURN_IF_ERROR(Elements("scale", context->input(1), split.per_channel, &args.scale));
    TF_RETURN_IF_ERROR(
        Elements("zero_point", context->input(2), split.per_channel, &args.zero_point));
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, x, &args.tensors));

    const auto* channels = KernelsOf<Backend, R>::Snap(device, args);
    const bool check = Backend::kOnHost && strict && device.ok();
    for (int64_t c = 0; check && c < args.tensors.layout.channels; ++c) {
      if (std::isnan(channels[c].grid.scale)) {
        return Invalid("The scale of channel ", c,
                       " must be positive and finite, and its zero point",
                       " finite. Received: ", args.scale[c], " and ", args.zero_point[c]);
      }
    }
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct QuantizeOp {
  AffineAttrs attrs;
  int64_t num_shared = 0;
  float momentum = 0;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("num_shared", &num_shared));
    TF_RETURN_IF_ERROR(op->GetAttr("momentum", &momentum));
    if (num_shared > 1) return Invalid("shared must hold at most one tensor");
    if (!(momentum <= 1)) return Invalid("momentum must be at most 1. Received: ", momentum);
    return attrs.Read(op);
  }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    const tf::Tensor& x = context->input(0);
    Split split;
    tf::TensorShape bounds_shape;
    TF_RETURN_IF_ERROR(SplitAlong(x, attrs.axis, &split));
    TF_RETURN_IF_ERROR(split.BoundsShape(&bounds_shape));
    QuantizeArgs<R> args{};
    args.tensors = split.tensors;
    args.format = attrs.format;
    args.grids = split.tensors.layout.channels;
    args.momentum = momentum;
    TF_RETURN_IF_ERROR(Elements("bounds", context->input(1), bounds_shape, &args.bounds));
    TF_RETURN_IF_ERROR(Elements("enabled", context->input(2), {}, &args.enabled));
    TF_RETURN_IF_ERROR(Elements("observe", context->input(3), {}, &args.observe));
    if (num_shared == 1) {
      TF_RETURN_IF_ERROR(Elements("shared", context->input(4), bounds_shape, &args.shared));
    }
    TF_RETURN_IF_ERROR(attrs.ReadEpilogue(context, x, &args.tensors, &args.epilogue));
    TF_RETURN_IF_ERROR(MainOutput(context, {0}, x, &args.tensors));
    TF_RETURN_IF_ERROR(NewOutput(context, 1, bounds_shape, &args.new_bounds));
    TF_RETURN_IF_ERROR(NewOutput(context, 2, split.per_channel, &args.scale));
    TF_RETURN_IF_ERROR(NewOutput(context, 3, split.per_channel, &args.zero_point));
    KernelsOf<Backend, R>::Quantize(device, args);
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct SnapGradOp {
  AffineAttrs attrs;
  std::string gradient;
  int64_t num_affine = 0;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("gradient", &gradient));
    TF_RETURN_IF_ERROR(op->GetAttr("num_affine", &num_affine));
    return attrs.Read(op);
  }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    const tf::Tensor &dy = context->input(0), &x = context->input(1);
    Split split;
    TF_RETURN_IF_ERROR(SplitAlong(x, attrs.axis, &split));
    TF_RETURN_IF_ERROR(CheckShape("dy", dy, x.shape()));
    SnapGradArgs<R> args{};
    args.tensors = split.tensors;
    args.tensors.dy = dy.data();
    args.format = attrs.format;
    args.grids = split.tensors.layout.channels;
    args.masked = gradient != "identity";
    TF_RETURN_IF_ERROR(Elements("scale", context->input(2), split.per_channel, &args.scale));
    TF_RETURN_IF_ERROR(
        Elements("zero_point", context->input(3), split.per_channel, &args.zero_point));
    TF_RETURN_IF_ERROR(attrs.ReadEpilogue(context, x, &args.tensors, &args.epilogue));
    TF_RETURN_IF_ERROR(MainOutput(context, {0, 1}, x, &args.tensors));

    const auto output_if = [&](bool wanted, int index, const tf::TensorShape& shape, R** elements) {
      R* unused;
      return NewOutput(context, index, wanted ? shape : tf::TensorShape{0},
                       wanted ? elements : &unused);
    };
    const tf::TensorShape field = num_affine ? context->input(4).shape() : tf::TensorShape{};
    TF_RETURN_IF_ERROR(output_if(gradient == "learned", 1, split.per_channel, &args.d_scale));
    TF_RETURN_IF_ERROR(output_if(gradient == "learned", 2, split.per_channel, &args.d_zero_point));
    TF_RETURN_IF_ERROR(output_if(num_affine >= 1, 3, field, &args.d_offset));
    TF_RETURN_IF_ERROR(output_if(num_affine >= 2, 4, field, &args.d_gain));
    KernelsOf<Backend, R>::SnapGrad(device, args);
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct FiniteBoundsOp {
  std::optional<int64_t> axis;

  absl::Status Read(tf::OpKernelConstruction* op) { return ReadAxis(op, &axis); }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    Split split;
    tf::TensorShape shape;
    float* bounds;
    TF_RETURN_IF_ERROR(SplitAlong(context->input(0), axis, &split));
    TF_RETURN_IF_ERROR(split.BoundsShape(&shape));
    TF_RETURN_IF_ERROR(NewOutput(context, 0, shape, &bounds));
    KernelsOf<Backend, R>::FiniteBounds(device, split.tensors, bounds);
    return absl::OkStatus();
  }
};

template <class Backend, class R>
struct ChannelMomentsOp {
  absl::Status Read(tf::OpKernelConstruction*) { return absl::OkStatus(); }

  absl::Status Run(tf::OpKernelContext* context, typename Backend::Device& device) const {
    Split split;
    const float* live;
    R *mean, *variance;
    TF_RETURN_IF_ERROR(SplitAlong(context->input(0), -1, &split));
    TF_RETURN_IF_ERROR(Elements("live", context->input(1), {}, &live));
    TF_RETURN_IF_ERROR(NewOutput(context, 0, split.per_channel, &mean));
    TF_RETURN_IF_ERROR(NewOutput(context, 1, split.per_channel, &variance));
    KernelsOf<Backend, R>::ChannelMoments(device, split.tensors, live, mean, variance);
    return absl::OkStatus();
  }
};

}  // namespace qdq

#define QDQ_REGISTER(Backend, device, Op, builder)                                  \
  REGISTER_KERNEL_BUILDER(builder.Device(device).TypeConstraint<Eigen::half>("T"),  \
                          Kernel<Backend, Op<Backend, float>>);                     \
  REGISTER_KERNEL_BUILDER(builder.Device(device).TypeConstraint<tf::bfloat16>("T"), \
                          Kernel<Backend, Op<Backend, float>>);                     \
  REGISTER_KERNEL_BUILDER(builder.Device(device).TypeConstraint<float>("T"),        \
                          Kernel<Backend, Op<Backend, float>>);                     \
  REGISTER_KERNEL_BUILDER(builder.Device(device).TypeConstraint<double>("T"),       \
                          Kernel<Backend, Op<Backend, double>>)

#define QDQ_REGISTER_ALL(Backend, device)                                                  \
  QDQ_REGISTER(Backend, device, RangeOp, Name("KerasQdqQuantizeAndDequantize"));           \
  QDQ_REGISTER(Backend, device, RangeOp, Name("KerasQdqQuantizeAndDequantizeV2"));         \
  QDQ_REGISTER(Backend, device, RangeOp,                                                   \
               Name("KerasQdqQuantizeAndDequantizeV3").HostMemory("num_bits"));            \
  QDQ_REGISTER(Backend, device, RangeOp, Name("KerasQdqQuantizeAndDequantizeV4"));         \
  QDQ_REGISTER(Backend, device, RangeGradOp, Name("KerasQdqQuantizeAndDequantizeV4Grad")); \
  QDQ_REGISTER(Backend, device, SnapOp, Name("KerasQdqSnap"));                             \
  QDQ_REGISTER(Backend, device, QuantizeOp, Name("KerasQdqQuantize"));                     \
  QDQ_REGISTER(Backend, device, SnapGradOp, Name("KerasQdqSnapGrad"));                     \
  QDQ_REGISTER(Backend, device, FiniteBoundsOp, Name("KerasQdqFiniteBounds"));             \
  QDQ_REGISTER(Backend, device, ChannelMomentsOp, Name("KerasQdqChannelMoments"))

#endif  // KERAS_QDQ_TENSORFLOW_OP_KERNELS_H_
