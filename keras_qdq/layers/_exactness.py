"""Which layer calls `predict` computes exactly as their target does."""

from keras_qdq._catalog.attention import Window
from keras_qdq._catalog.rows import Range
from keras_qdq._catalog.sizes import FromSizes
from keras_qdq._targets import target_in_force
from keras_qdq._targets.kernels import Kernels
from keras_qdq.layers._activation_quantizer import ActivationQuantizer
from keras_qdq.layers._linear_step import LinearStep
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._steps import Step

IN_FLOAT = "it computes in float"
NO_GRID = "it can't see a quantizer with one scale before each of its inputs"


def why_inexact(step: Step) -> str | None:
    """Returns why a layer call may differ from the device, or None if the call is exact.

    The text completes "may differ from the device, because". The target must have `Kernels`.
    """
    assert step.target and step.target.kernels
    row, link, target = step.plan.row, step.link, step.target
    is_integer = step.plan.arithmetic is Arithmetic.INTEGER
    if row.range is Range.WEIGHT:
        return None if step.weights or not step.outputs else IN_FLOAT
    if isinstance(step.layer, Window | FromSizes) and step.layer.is_exact:
        return None
    if step.placement.prepares_input and row.view:
        return None
    if not step.outputs and row.inherits_range and not row.makes_values:
        return None
    if not is_integer or step.plan.is_opaque or (step.weights and not row.view):
        return IN_FLOAT
    if link.op and not link.op.computes and not link.sources:
        return None
    sources = [s for s in link.sources.values() if s and not s.format.per_channel]
    if not sources or len(sources) < len(link.sources):
        return NO_GRID
    if (op := link.op) is None or not step.outputs:
        return f"{target.runtime} has no integer kernel for it{' with a mask' * link.is_masked}"
    element = step.outputs[0].format.element
    changes_width = any(source.format.element.dtype != element.dtype for source in sources)
    refines = op.name == "softmax" and element.num_bits > 8
    if changes_width and not (row.inherits_range or row.function or refines):
        return "its inputs and its output differ in width"
    if element.num_bits > 8 and op.name in target.missing_at_16_bits:
        return f"{target.runtime} has no integer kernel for it at 16 bits"
    if reason := target.why_not_exact(op.name, sources[0].format.element):
        return f"{target.runtime} {reason}"
    return _why_inexact_linear(step) if isinstance(step, LinearStep) else None


def _why_inexact_linear(step: LinearStep) -> str | None:
    if step.always_trains:
        return "its batch norm gets `training=True`"
    for fmt in (quantizer.format for quantizer in step.weights):
        if fmt.element.num_bits > 8 or (fmt.per_channel and not fmt.element.symmetric):
            return "its weights have more than 8 bits, or a zero point for each channel"
    return None


def exact_kernels(step: Step) -> Kernels | None:
    """Returns the target's `Kernels`, if the layer call rounds its output and is exact."""
    kernels = step.target.kernels if step.target else None
    return kernels if kernels and step.outputs and not why_inexact(step) else None


def requantizing_kernels(quantizer: ActivationQuantizer) -> Kernels | None:
    """Returns the target's `Kernels`, if the quantizer moves integers to another grid."""
    source, target = quantizer.arrival.source, target_in_force(quantizer.target_name)
    return target.kernels if target and source and not source.format.per_channel else None
