// The ops' signatures and shape functions. keras_qdq/raw_ops.py and keras_qdq/ops/_layer_ops.py
// say what they compute.

#include <string>
#include <vector>

#include "tensorflow/core/framework/common_shape_fns.h"
#include "tensorflow/core/framework/op.h"
#include "tensorflow/core/framework/shape_inference.h"

namespace qdq {
namespace {

using tensorflow::shape_inference::InferenceContext;
using tensorflow::shape_inference::ScalarShape;
using tensorflow::shape_inference::ShapeHandle;
using tensorflow::shape_inference::UnchangedShape;
using tensorflow::shape_inference::UnknownShape;

constexpr char kStorageType[] = "T: {half, bfloat16, float, double}";
constexpr char kComputeType[] = "R: {float, double} = DT_FLOAT";
constexpr char kRoundMode[] = "round_mode: {'HALF_TO_EVEN', 'HALF_UP'} = 'HALF_TO_EVEN'";
constexpr char kGradient[] = "gradient: {'identity', 'mask', 'learned'} = 'mask'";
// Empty for the whole tensor, or one axis, counted as in NumPy.
constexpr char kOptionalAxis[] = "axis: list(int) = []";

// Finds the shape of one value per channel of `x`: [] with no axis, or [channels].
absl::Status ChannelShape(InferenceContext* c, ShapeHandle x, const std::vector<int64_t>& axis,
                          ShapeHandle* shape) {
  *shape = c->Scalar();
  if (axis.empty()) return absl::OkStatus();
  if (c->RankKnown(x) && (axis[0] < -c->Rank(x) || axis[0] >= c->Rank(x))) {
    return absl::InvalidArgumentError(
        absl::StrCat("axis ", axis[0], " is out of range for a tensor of rank ", c->Rank(x)));
  }
  *shape = c->Vector(c->RankKnown(x) ? c->Dim(x, axis[0]) : c->UnknownDim());
  return absl::OkStatus();
}

// Finds the per-channel shape for the op's `axis` attribute, and checks that `inputs` have it.
absl::Status ChannelShape(InferenceContext* c, int x, std::vector<int> inputs, ShapeHandle* shape) {
  std::vector<int64_t> axis;
  if (int64_t raw_axis; c->GetAttr("axis", &raw_axis).ok()) {
    if (raw_axis < -1) return absl::InvalidArgumentError("axis must be -1 (per tensor) or more");
    if (raw_axis != -1) axis = {raw_axis};
  } else {
    TF_RETURN_IF_ERROR(c->GetAttr("axis", &axis));
  }
  TF_RETURN_IF_ERROR(ChannelShape(c, c->input(x), axis, shape));
  for (int input : inputs) TF_RETURN_IF_ERROR(c->Merge(c->input(input), *shape, shape));
  return absl::OkStatus();
}

absl::Status RangeShape(InferenceContext* c) {
  bool given;
  TF_RETURN_IF_ERROR(c->GetAttr("range_given", &given));
  ShapeHandle channels;
  TF_RETURN_IF_ERROR(ChannelShape(c, 0, given ? std::vector{1, 2} : std::vector<int>{}, &channels));
  return UnchangedShape(c);
}

REGISTER_OP("KerasQdqQuantizeAndDequantize")
    .Input("input: T")
    .Output("output: T")
    .Attr(kStorageType)
    .Attr("signed_input: bool = true")
    .Attr("num_bits: int = 8")
    .Attr("range_given: bool = false")
    .Attr("input_min: float = 0")
    .Attr("input_max: float = 0")
    .SetShapeFn(UnchangedShape);

// V2 and V4 differ only in their gradient.
#define QDQ_REGISTER_V2_OR_V4(name)       \
  REGISTER_OP(name)                       \
      .Input("input: T")                  \
      .Input("input_min: T")              \
      .Input("input_max: T")              \
      .Output("output: T")                \
      .Attr(kStorageType)                 \
      .Attr("signed_input: bool = true")  \
      .Attr("num_bits: int = 8")          \
      .Attr("range_given: bool = false")  \
      .Attr(kRoundMode)                   \
      .Attr("narrow_range: bool = false") \
      .Attr("axis: int = -1")             \
      .SetShapeFn(RangeShape)

QDQ_REGISTER_V2_OR_V4("KerasQdqQuantizeAndDequantizeV2");
QDQ_REGISTER_V2_OR_V4("KerasQdqQuantizeAndDequantizeV4");

// The last two attributes, which TensorFlow's V3 lacks, let it be V4 with a run-time `num_bits`.
REGISTER_OP("KerasQdqQuantizeAndDequantizeV3")
    .Input("input: T")
    .Input("input_min: T")
    .Input("input_max: T")
    .Input("num_bits: int32")
    .Output("output: T")
    .Attr(kStorageType)
    .Attr("signed_input: bool = true")
    .Attr("range_given: bool = true")
    .Attr("narrow_range: bool = false")
    .Attr("axis: int = -1")
    .Attr(kRoundMode)
    .Attr("masked_gradient: bool = false")
    .SetShapeFn(RangeShape);

REGISTER_OP("KerasQdqQuantizeAndDequantizeV4Grad")
    .Input("gradients: T")
    .Input("input: T")
    .Input("input_min: T")
    .Input("input_max: T")
    .Output("input_backprop: T")
    .Output("input_min_backprop: T")
    .Output("input_max_backprop: T")
    .Attr(kStorageType)
    .Attr("axis: int = -1")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle x, channels;
      TF_RETURN_IF_ERROR(c->Merge(c->input(0), c->input(1), &x));
      TF_RETURN_IF_ERROR(ChannelShape(c, 1, {2, 3}, &channels));
      c->set_output(0, x);
      c->set_output(1, channels);
      c->set_output(2, channels);
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqSnap")
    .Input("x: T")
    .Input("scale: R")
    .Input("zero_point: R")
    .Output("y: T")
    .Attr(kStorageType)
    .Attr(kComputeType)
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr(kOptionalAxis)
    .Attr(kRoundMode)
    .Attr(kGradient)
    .Attr("strict: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle channels;
      TF_RETURN_IF_ERROR(ChannelShape(c, 0, {1, 2}, &channels));
      return UnchangedShape(c);
    });

// `affine` is the first 0, 1, 2 or 5 of: offset, gain, mean, inverse_variance, live.
REGISTER_OP("KerasQdqQuantize")
    .Input("x: T")
    .Input("bounds: float")
    .Input("enabled: float")
    .Input("observe: float")
    .Input("shared: num_shared * float")
    .Input("affine: num_affine * R")
    .Output("y: T")
    .Output("new_bounds: float")
    .Output("scale: float")
    .Output("zero_point: float")
    .Attr(kStorageType)
    .Attr(kComputeType)
    .Attr("num_shared: int >= 0")
    .Attr("num_affine: int >= 0")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr("symmetric: bool")
    .Attr("power_of_two: bool = false")
    .Attr(kOptionalAxis)
    .Attr(kRoundMode)
    .Attr(kGradient)
    .Attr("momentum: float = -1")
    .Attr("floor: float = -inf")
    .Attr("ceiling: float = inf")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle channels, bounds;
      TF_RETURN_IF_ERROR(ChannelShape(c, 0, {}, &channels));
      TF_RETURN_IF_ERROR(c->Concatenate(c->Vector(2), channels, &bounds));
      TF_RETURN_IF_ERROR(c->Merge(c->input(1), bounds, &bounds));
      TF_RETURN_IF_ERROR(c->Subshape(bounds, 1, &channels));
      c->set_output(1, bounds);
      c->set_output(2, channels);
      c->set_output(3, channels);
      return UnchangedShape(c);
    });

// The gradient of both Snap and Quantize. An output that does not apply is empty.
REGISTER_OP("KerasQdqSnapGrad")
    .Input("dy: T")
    .Input("x: T")
    .Input("scale: R")
    .Input("zero_point: R")
    .Input("affine: num_affine * R")
    .Output("dx: T")
    .Output("d_scale: R")
    .Output("d_zero_point: R")
    .Output("d_offset: R")
    .Output("d_gain: R")
    .Attr(kStorageType)
    .Attr(kComputeType)
    .Attr("num_affine: int >= 0")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr(kOptionalAxis)
    .Attr(kRoundMode)
    .Attr(kGradient)
    .Attr("floor: float = -inf")
    .Attr("ceiling: float = inf")
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle x, channels;
      std::string gradient;
      TF_RETURN_IF_ERROR(c->Merge(c->input(0), c->input(1), &x));
      TF_RETURN_IF_ERROR(ChannelShape(c, 1, {2, 3}, &channels));
      TF_RETURN_IF_ERROR(c->GetAttr("gradient", &gradient));
      c->set_output(0, x);
      for (int i : {1, 2}) c->set_output(i, gradient == "learned" ? channels : c->Vector(0));
      for (int i : {3, 4})
        c->set_output(i, i + 1 < c->num_inputs() ? c->input(i + 1) : c->Vector(0));
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqFiniteBounds")
    .Input("x: T")
    .Output("bounds: float")
    .Attr(kStorageType)
    .Attr(kOptionalAxis)
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle channels, bounds;
      TF_RETURN_IF_ERROR(ChannelShape(c, 0, {}, &channels));
      TF_RETURN_IF_ERROR(c->Concatenate(c->Vector(2), channels, &bounds));
      c->set_output(0, bounds);
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqChannelMoments")
    .Input("x: T")
    .Input("live: float")
    .Output("mean: R")
    .Output("variance: R")
    .Attr(kStorageType)
    .Attr(kComputeType)
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle channels;
      TF_RETURN_IF_ERROR(ChannelShape(c, c->input(0), std::vector<int64_t>{-1}, &channels));
      c->set_output(0, channels);
      c->set_output(1, channels);
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqQuantizeGroups")
    .Input("x: float")
    .Input("bounds: float")
    .Input("enabled: float")
    .Output("y: float")
    .Output("bounds_in_use: float")
    .Output("scale: float")
    .Output("zero_point: float")
    .Attr("group_size: int >= 1")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr("symmetric: bool")
    .Attr("power_of_two: bool")
    .Attr(kRoundMode)
    .Attr(kGradient)
    .SetShapeFn([](InferenceContext* c) {
      ShapeHandle scales;
      TF_RETURN_IF_ERROR(c->Subshape(c->input(1), 1, &scales));
      for (int i : {0, 1}) c->set_output(i, c->input(i));
      for (int i : {2, 3}) c->set_output(i, scales);
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqQuantizeGroupsGrad")
    .Input("x: float")
    .Input("bounds: float")
    .Input("enabled: float")
    .Input("bounds_in_use: float")
    .Input("dy: float")
    .Output("dx: float")
    .Output("d_bounds: float")
    .Attr("group_size: int >= 1")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr("symmetric: bool")
    .Attr("power_of_two: bool")
    .Attr(kRoundMode)
    .SetShapeFn([](InferenceContext* c) {
      for (int i : {0, 1}) c->set_output(i, c->input(i));
      return absl::OkStatus();
    });

// The callers of the next three ops know the static shapes of the results, and set them.
REGISTER_OP("KerasQdqProgram")
    .Input("inputs: input_types")
    .Output("y: T")
    .Attr("input_types: list({float, double})")
    .Attr("T: {float, double}")
    .Attr("program: string")
    .SetShapeFn(UnknownShape);

REGISTER_OP("KerasQdqPack")
    .Input("x: float")
    .Input("scale: float")
    .Input("zero_point: float")
    .Output("packed: int8")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .SetShapeFn(UnknownShape);

// With a `window`, this op is a convolution with channels last.
REGISTER_OP("KerasQdqProduct")
    .Input("x: float")
    .Input("scale: float")
    .Input("zero_point: float")
    .Input("packed: int8")
    .Output("sums: T")
    .Attr("T: {float, double}")
    .Attr("quant_min: int")
    .Attr("quant_max: int")
    .Attr("is_right_wide: bool")
    .Attr("window: list(int) = []")
    .Attr("strides: list(int) = []")
    .Attr("dilations: list(int) = []")
    .Attr("padding: {'SAME', 'VALID'} = 'VALID'")
    .SetShapeFn(UnknownShape);

// `a` may have more than two axes, unless it is transposed. `grids` is empty, or it holds the scale
// and zero point of `a` and then of `b`, whose codes must be signed bytes.
REGISTER_OP("KerasQdqMatMul")
    .Input("a: float")
    .Input("b: float")
    .Input("grids: num_grids * float")
    .Output("product: float")
    .Attr("num_grids: int >= 0")
    .Attr("transpose_a: bool = false")
    .Attr("transpose_b: bool = false")
    .SetShapeFn([](InferenceContext* c) {
      if (c->Rank(c->input(0)) == 2) return tensorflow::shape_inference::MatMulShape(c);
      bool transposes_b;
      ShapeHandle b, shape;
      TF_RETURN_IF_ERROR(c->GetAttr("transpose_b", &transposes_b));
      TF_RETURN_IF_ERROR(c->WithRank(c->input(1), 2, &b));
      TF_RETURN_IF_ERROR(c->ReplaceDim(c->input(0), -1, c->Dim(b, !transposes_b), &shape));
      c->set_output(0, shape);
      return absl::OkStatus();
    });

REGISTER_OP("KerasQdqLookUp")
    .Input("x: float")
    .Input("table: float")
    .Input("scale: float")
    .Input("first: float")
    .Output("y: float")
    .SetShapeFn(UnchangedShape);

REGISTER_OP("KerasQdqSimdTarget").Output("name: string").SetShapeFn(ScalarShape);

}  // namespace
}  // namespace qdq
