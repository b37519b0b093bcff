// Turns attributes and tensors into the kernels' arguments, and refuses any that do not fit.

#ifndef KERAS_QDQ_TENSORFLOW_ARGUMENTS_H_
#define KERAS_QDQ_TENSORFLOW_ARGUMENTS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "kernels/kernels.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

namespace tf = tensorflow;

template <class... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline absl::Status CheckShape(const char* name, const tf::Tensor& tensor,
                               const tf::TensorShape& shape) {
  if (tensor.shape() == shape) return absl::OkStatus();
  return Invalid(name, " must have shape ", shape.DebugString(),
                 ". Received: ", tensor.shape().DebugString());
}

// Checks that a tensor has this shape and the type T, and points `elements` at its data.
template <class T>
absl::Status Elements(const char* name, const tf::Tensor& tensor, const tf::TensorShape& shape,
                      const T** elements) {
  if (tensor.dtype() != tf::DataTypeToEnum<T>::value) {
    return Invalid(name, " must be ", tf::DataTypeString(tf::DataTypeToEnum<T>::value),
                   ". Received: ", tf::DataTypeString(tensor.dtype()));
  }
  *elements = static_cast<const T*>(tensor.data());
  return CheckShape(name, tensor, shape);
}

template <class T>
absl::Status NewOutput(tf::OpKernelContext* context, int index, const tf::TensorShape& shape,
                       T** elements) {
  if (context->expected_output_dtype(index) != tf::DataTypeToEnum<T>::value) {
    return Invalid("R must be double when T is double, and float otherwise");
  }
  tf::Tensor* tensor;
  TF_RETURN_IF_ERROR(context->allocate_output(index, shape, &tensor));
  *elements = static_cast<T*>(tensor->data());
  return absl::OkStatus();
}

// Allocates output 0 in the shape of `x`. It reuses the buffer of one of the `reusable` inputs, if
// nothing else holds that buffer.
inline absl::Status MainOutput(tf::OpKernelContext* context, absl::Span<const int> reusable,
                               const tf::Tensor& x, Tensors* tensors) {
  tf::Tensor* output;
  TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output(reusable, 0, x.shape(), &output));
  tensors->out = output->data();
  return absl::OkStatus();
}

// A tensor, split into channels along an axis.
struct Split {
  Tensors tensors;
  tf::TensorShape per_channel;  // [] or [channels]

  absl::Status BoundsShape(tf::TensorShape* shape) const {
    *shape = {2};
    return shape->AppendShapeWithStatus(per_channel);
  }
};

inline absl::Status SplitAlong(const tf::Tensor& x, std::optional<int64_t> axis, Split* split) {
  const Storage storage = x.dtype() == tf::DT_HALF       ? Storage::kFloat16
                          : x.dtype() == tf::DT_BFLOAT16 ? Storage::kBfloat16
                                                         : Storage::kReal;
  *split = {{{1, 1, x.NumElements()}, storage, x.data(), nullptr, nullptr}, {}};
  if (!axis) return absl::OkStatus();
  if (*axis < -x.dims() || *axis >= x.dims()) {
    return Invalid("axis ", *axis, " is out of range for a tensor of rank ", x.dims());
  }
  const int index = (*axis + x.dims()) % x.dims();
  Layout& layout = split->tensors.layout;
  layout = {0, x.dim_size(index), 1};
  if (x.NumElements() > 0) {  // The other dimensions of an empty tensor may overflow.
    for (int i = index + 1; i < x.dims(); ++i) layout.inner *= x.dim_size(i);
    layout.outer = x.NumElements() / (layout.channels * layout.inner);
  }
  split->per_channel = {layout.channels};
  return absl::OkStatus();
}

// Splits `x` for parameters of `shape`, if they are a scalar or have one value per row of `x`. For
// any other shape, `split` is unchanged.
inline void SplitToBroadcast(const tf::Tensor& x, const tf::TensorShape& shape, Split* split) {
  bool is_column = shape.dims() == x.dims() && shape != split->per_channel;
  for (int i = 0; is_column && i < x.dims(); ++i) {
    is_column = shape.dim_size(i) == (i + 1 < x.dims() ? x.dim_size(i) : 1);
  }
  if (!is_column && shape.dims() > 0) return;
  const int64_t count = shape.num_elements(), size = x.NumElements();
  split->tensors.layout = size ? Layout{1, count, size / count} : Layout{0, count, 1};
  split->per_channel = shape;
}

// Reads an attribute that only some versions of an op have.
template <class T>
absl::Status OptionalAttr(tf::OpKernelConstruction* op, const char* name, T* value) {
  return op->HasAttr(name) ? op->GetAttr(name, value) : absl::OkStatus();
}

inline absl::Status ReadRoundMode(tf::OpKernelConstruction* op, IntType* format) {
  std::string mode;
  TF_RETURN_IF_ERROR(OptionalAttr(op, "round_mode", &mode));
  format->half_up = mode == "HALF_UP";
  return absl::OkStatus();
}

// Reads the axis of QuantizeAndDequantize V2 to V4, where -1 means the whole tensor.
inline absl::Status ReadRawAxis(tf::OpKernelConstruction* op, std::optional<int64_t>* axis) {
  int64_t value = -1;
  TF_RETURN_IF_ERROR(OptionalAttr(op, "axis", &value));
  if (value < -1) return Invalid("axis must be -1 (per tensor) or more. Received: ", value);
  if (value != -1) *axis = value;
  return absl::OkStatus();
}

inline absl::Status ReadAxis(tf::OpKernelConstruction* op, std::optional<int64_t>* axis) {
  std::vector<int64_t> values;
  TF_RETURN_IF_ERROR(op->GetAttr("axis", &values));
  if (values.size() > 1) return Invalid("axis must hold at most one axis");
  if (!values.empty()) *axis = values[0];
  return absl::OkStatus();
}

inline absl::Status SetBits(int64_t num_bits, bool is_signed, bool narrow, IntType* format) {
  const int most = is_signed ? 61 : 62;
  if (num_bits < 1 || num_bits > most) {
    return Invalid("num_bits must be between 1 and ", most, ". Received: ", num_bits);
  }
  format->quant_min = is_signed ? -(int64_t{1} << (num_bits - 1)) + narrow : 0;
  format->quant_max = (int64_t{1} << (num_bits - is_signed)) - 1;
  return absl::OkStatus();
}

// The attributes of Snap, Quantize and SnapGrad.
struct AffineAttrs {
  IntType format;
  std::optional<int64_t> axis;
  float floor = -kInfinity<float>, ceiling = kInfinity<float>;

  absl::Status Read(tf::OpKernelConstruction* op) {
    TF_RETURN_IF_ERROR(op->GetAttr("quant_min", &format.quant_min));
    TF_RETURN_IF_ERROR(op->GetAttr("quant_max", &format.quant_max));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "symmetric", &format.symmetric));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "power_of_two", &format.power_of_two));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "floor", &floor));
    TF_RETURN_IF_ERROR(OptionalAttr(op, "ceiling", &ceiling));
    TF_RETURN_IF_ERROR(ReadRoundMode(op, &format));
    if (format.quant_min >= format.quant_max) {
      return Invalid("quant_min must be less than quant_max. Received: ", format.quant_min, " and ",
                     format.quant_max);
    }
    if (format.symmetric && (format.quant_min > 0 || format.quant_max <= 0)) {
      return Invalid("A symmetric format needs quant_min <= 0 < quant_max. Received: ",
                     format.quant_min, " and ", format.quant_max);
    }
    if (!(floor <= ceiling)) {
      return Invalid("clamp must be (low, high). Received: (", floor, ", ", ceiling, ")");
    }
    return ReadAxis(op, &axis);
  }

  // Reads the `affine` inputs, whose shape decides how `x` is split.
  template <class R>
  absl::Status ReadEpilogue(tf::OpKernelContext* context, const tf::Tensor& x, Tensors* tensors,
                            Epilogue<R>* epilogue) const {
    epilogue->floor = floor;
    epilogue->ceiling = ceiling;
    tf::OpInputList inputs;
    TF_RETURN_IF_ERROR(context->input_list("affine", &inputs));
    if (inputs.size() == 0) return absl::OkStatus();
    if (axis) return Invalid("affine needs one range for the whole tensor: pass axis=None");
    if (inputs.size() > 2 && inputs.size() != 5) {
      return Invalid("affine must have 1, 2 or 5 fields. Received: ", inputs.size());
    }
    Split split;
    TF_RETURN_IF_ERROR(SplitAlong(x, -1, &split));
    if (inputs.size() <= 2) SplitToBroadcast(x, inputs[0].shape(), &split);
    tensors->layout = split.tensors.layout;
    const std::pair<const char*, const R**> fields[] = {
        {"offset", &epilogue->offset},
        {"gain", &epilogue->gain},
        {"mean", &epilogue->mean},
        {"inverse_variance", &epilogue->inverse_variance},
        {"live", &epilogue->live}};
    for (int i = 0; i < inputs.size(); ++i) {
      const auto [name, elements] = fields[i];
      const bool scalar = elements == &epilogue->live;
      TF_RETURN_IF_ERROR(
          Elements(name, inputs[i], scalar ? tf::TensorShape{} : split.per_channel, elements));
    }
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_ARGUMENTS_H_
