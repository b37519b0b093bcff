"""Checks whether a target can run a model. These checks need no data, and they write no file."""

import dataclasses
import gc
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._catalog.inert import TrainingSwitch
from keras_qdq._catalog.rows import is_float
from keras_qdq._export.backend import LARGEST_MESSAGE, Contents, Options
from keras_qdq._export.pipeline import captured, exporting, lowered
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, ExportError, MissingPackage
from keras_qdq._export.streaming.program import StreamingProgram, stateful_program
from keras_qdq._formats import Format
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call, producer
from keras_qdq._rewrite.graph import calls_behind
from keras_qdq._rewrite.unrounded import RAW
from keras_qdq._schemes import FLOAT
from keras_qdq._targets.lowering import FloatOp
from keras_qdq._targets.target import Target
from keras_qdq.layers import _links
from keras_qdq.layers._control import effective_row, layers_of, stateful_layers, target_holders
from keras_qdq.layers._exactness import IN_FLOAT, NO_GRID, why_inexact
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._plan import Arithmetic
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._steps import Step
from keras_qdq.layers._storage import stored_bytes

_NARROW = "Give each 8 bits with Rule(name, 'int8')"
_LAYERS_LISTED = 8
_UNWRAPPED = "no Quantized wraps it"
_CURES = {
    NO_GRID: "Put a FakeQuant before it, in the same Functional or Sequential model",
    f"{IN_FLOAT}, since {RAW}": (
        "Make the Normalization the first layer, or replace it with a Rescaling; or do the steps "
        "before it outside of the model"
    ),
    _UNWRAPPED: "Wrap it, or use `quantize_model`",
}


def _float_fallback(target: Target) -> str:
    """Returns the last clause of an error's advice, which says how to keep a layer in float."""
    if target.has_float_layers:
        return "or keep it in float with Rule(name, None)"
    return "or keep it in float with Rule(name, None) and the target 'micro'"


def check_model(model: keras.Model, target: Target) -> str | None:
    """Raises if `target` can't run the model. Returns a warning if `predict` may differ from it."""
    holders, calls = target_holders(model), list(calls_in(model))
    wrappers = [holder for holder in holders if isinstance(holder, Quantized)]
    steps = [w.step(site) for w in wrappers for site in range(w.placement.sites)]
    objections = [(step.path, own) for step in steps for own in _objections_to_step(step, target)]
    for quantizer in (holder for holder in holders if isinstance(holder, FakeQuant)):
        objections.append((quantizer.name, _objection_to_activations(quantizer.format, target)))
    for layer, objection in objections:
        if objection:
            raise ValueError(f"Layer {layer!r} has {objection}")
    if target.kernels is None:
        return None
    _check_types_and_shapes(model, target)
    for call in calls:
        _check_link(call)
    unwanted = {call.operation.name: _UNWRAPPED for call in calls if _leaves_the_grid(call)}
    wanted: dict[str, str] = {}
    for step in steps:
        if reason := why_inexact(step):
            placement = step.placement
            is_float_by_scheme = step.plan.scheme == FLOAT and not placement.float_reason
            if placement.float_reason:
                reason = f"{reason}, since {placement.float_reason}"
            is_wanted = placement.float_by_rule or is_float_by_scheme
            (wanted if is_wanted else unwanted)[step.path] = reason
    unwanted |= {} if target.has_float_layers else wanted
    if unwanted and target.needs_integers:
        reason = next(iter(unwanted.values()))
        refuses_float = wanted and not target.has_float_layers
        advice = "In place of float, try Rule(name, 'w8a16')" if refuses_float else "Replace each"
        cure = _CURES.get(reason, f"{advice}, {_float_fallback(target)}")
        raise ValueError(
            f"The target {target.name!r} can't run these layers in integers:{_listed(unwanted)}\n"
            f"{_NARROW if reason.endswith('16 bits') else cure}."
        )
    # If no activation is quantized, `predict` is not expected to be bit-exact, so do not warn.
    if not (unwanted or wanted) or not layers_of(model, FakeQuant):
        return None
    return (
        f"`predict` may differ from {target.runtime} in these layers, and so in all that follow "
        f"them:{_listed(unwanted | wanted)}"
    )


def check_size(model: keras.Model, target: Target | None) -> None:
    """Raises if the weights are too large for the file format.

    No target means a SavedModel, which stores the integer weights inside its graph.
    """
    if (not target or target.has_firmware) and (size := stored_bytes(model)) > LARGEST_MESSAGE:
        raise ExportError(
            f"The weights of model {model.name!r} take {size:,} bytes, and a file for "
            f"{target.runtime if target else 'TensorFlow'} holds at most {LARGEST_MESSAGE:,}. Use "
            "fewer bits, or export for the target 'litert' or 'onnxruntime', which have no limit."
        )


def check_ops(model: keras.Model, target: Target) -> str | None:
    """Lowers the model's graph, and raises if the target lacks an op. May return a warning."""
    was_collecting = gc.isenabled()
    gc.disable()  # The many short-lived objects would trigger a scan of all TensorFlow objects.
    try:
        check_size(model, target)
        with exporting(), np.errstate(all="ignore"):  # A scale is 0 until its range has seen data.
            program = program_to_check(model, target)
            graph, _ = captured(program, options := Options(contents=Contents.STRUCTURE))
            _, ops = lowered(graph, program, options)
        return check_float_ops(ops, target)
    except MissingPackage as error:
        return f"Whether {target.runtime} runs this model was not checked. {error}"
    except ConversionError as error:
        raise ValueError(f"{error.cause} Replace the layer.") from error
    except ExportError as error:
        raise ValueError(f"The target {target.name!r} can't run this model. {error}") from error
    finally:
        if was_collecting:
            gc.enable()


def check_float_ops(ops: list[FloatOp], target: Target) -> str | None:
    """Returns a warning about unrequested float ops, or raises if the target needs integers."""
    cure = (
        "If such a layer has 16 bits, try Rule(name, 'int8'). Otherwise replace it, "
        f"{_float_fallback(target)}."
    )
    if target.needs_integers and (complaint := complaint_about(ops, cure)):
        raise ExportError(complaint)
    cure = (
        "`export` will need `allow_float=True`, unless you replace each of these layers "
        f"{_float_fallback(target)}."
    )
    return complaint_about(ops, cure)


def refuse_float_ops(ops: list[FloatOp]) -> None:
    cure = (
        "Pass `allow_float=True` to accept this, or replace the layers. In a hand-built model, "
        "start with a FakeQuant and wrap each layer that computes in Quantized."
    )
    if complaint := complaint_about(ops, cure):
        raise ExportError(complaint)


def complaint_about(ops: list[FloatOp], cure: str) -> str | None:
    """Returns a message that lists the float ops that no rule or scheme asked for, or None."""
    unwanted: dict[str, set[str]] = {}
    for name, origin in (op for op in ops if not op.origin.is_float_wanted):
        unwanted.setdefault(origin.layer, set()).add(name)
    if not unwanted:
        return None
    layers = _listed({layer: ", ".join(sorted(names)) for layer, names in unwanted.items()})
    return f"These layers would run in float, and no rule or scheme asks for that:{layers}\n{cure}"


def _listed(reasons: dict[str, str]) -> str:
    """Returns one line for each of the first few layers."""
    lines = [f"\n  {layer!r}: {reason}" for layer, reason in reasons.items()]
    more = len(lines) - _LAYERS_LISTED
    return "".join(lines[:_LAYERS_LISTED]) + f"\n  and {more} more" * (more > 0)


def program_to_check(model: keras.Model, target: Target, batch: int | None = 1) -> Program:
    """Returns the program to check. It is one time step if the target can take no other form."""
    if stateful_layers(model):
        return stateful_program(model, None, 1)
    if problem := target.objection_to_sizes(model.inputs):
        try:
            return StreamingProgram(model, None, 1)
        except ExportError as error:
            raise ValueError(f"{problem} Or else stream the model: {error}") from error
    return Program(model, None, model.inputs[0].shape[0] or batch, will_run=False)


def calls_in(model: keras.Model) -> Iterator[Call]:
    """Yields the calls that the model makes in inference."""

    def in_inference(y: keras.KerasTensor) -> Call | None:
        call = producer(y)
        layer = call and getattr(call.operation, "layer", call.operation)
        is_switch = isinstance(layer, TrainingSwitch)
        return dataclasses.replace(call, args=call.args[:1]) if call and is_switch else call

    for graph in layers_of(model, keras.Model):
        yield from calls_behind(getattr(graph, "outputs", []), in_inference)


def _objection_to_activations(fmt: Format, target: Target) -> str | None:
    has_zero_point = not fmt.element.symmetric or fmt.element.quant_min == 0
    return target.objection_to_activations(fmt, _float_fallback(target)) or (
        target.objection_to_zero_point(fmt.element) if has_zero_point else None
    )


def _objections_to_step(step: Step, target: Target) -> Iterator[str | None]:
    """Yields why `target` can't run this layer call. Each text continues "Layer 'name' has"."""
    plan, runtime = step.plan, target.runtime
    yield from (_objection_to_activations(q.format, target) for q in step.outputs)
    for element in (q.format.element for q in step.weights if plan.row.view):
        yield target.objection_to_kernel(element, element.quant_min, _float_fallback(target))
    for fmt in (q.format for q in step.weights if q.format.group_size):
        yield target.objection_to_groups(fmt, plan.arithmetic is Arithmetic.DYNAMIC)
    if plan.arithmetic is Arithmetic.DYNAMIC and not target.dynamic_products:
        yield f"dynamic ranges, which {runtime} does not have. Use the scheme 'int8'."
    if target.needs_integers and step.weights and plan.arithmetic is not Arithmetic.INTEGER:
        yield (
            f"integer weights and float activations, which {runtime} can't compute. Use "
            f"'int8', 'w4a8' or 'w8a16', {_float_fallback(target)}."
        )
    if (op := step.link.op) and op.name == "softmax" and step.outputs:
        classes = step.link.shapes[0][op.attrs["axis"]] or 0
        if classes > target.most_classes and step.outputs[0].num_bits <= 8:
            yield (
                f"a softmax of {classes} values, and {runtime}'s takes {target.most_classes} at "
                f"most. End the model with the logits, {_float_fallback(target)}."
            )


def _check_types_and_shapes(model: keras.Model, target: Target) -> None:
    for layer in layers_of(model, keras.Layer):
        computes = not (
            keras_api.is_functional(layer) or isinstance(layer, Quantizer | keras.Sequential)
        )
        if computes and layer.dtype_policy.name in ("float16", "bfloat16", "float64"):
            raise ValueError(
                f"Layer {layer.name!r} computes in {layer.compute_dtype}, but matching the "
                f"integers of {target.runtime} needs float32. Quantize a model whose dtype "
                "policy is 'float32', 'mixed_float16' or 'mixed_bfloat16'."
            )
    for layer in layers_of(model, keras.layers.Masking) if target.needs_integers else ():
        if np.any(layer.mask_value):
            raise ValueError(
                f"Layer {layer.name!r} masks the value {layer.mask_value}, but {target.runtime} "
                "gets quantized inputs, in which only 0 is sure to be exact. Pad with zeros and "
                "use mask_value=0, or make the mask an input."
            )
    for x in model.inputs:
        if target.input_types and x.dtype not in target.input_types:
            raise ValueError(
                f"Input {x.name!r} has the dtype {x.dtype}, which {target.runtime} can't compute "
                f"with. Give `keras.Input`, or `sample_input`, one of {target.input_types}."
            )
    has_free_size = any(None in x.shape[2:] for x in model.inputs)  # The time axis may be streamed.
    if has_free_size and (problem := target.objection_to_sizes(model.inputs)):
        raise ValueError(problem)


def _check_link(call: Call) -> None:
    """Raises if this call's inputs are on other grids than the layer was first linked to."""

    def quantizer(source: Any) -> Any:
        return getattr(source, "quantizer", None)

    layer, flat = call.operation, keras.tree.flatten(call.args)
    if isinstance(layer, Quantized):
        known = layer.links[call.kwargs.get("site", 0)].sources
    else:
        known = {0: layer.arrival.source} if isinstance(layer, FakeQuant) else {}
    if any(quantizer(_links.source_of(flat[n])) is not quantizer(s) for n, s in known.items()):
        raise ValueError(
            f"Layer {layer.name!r} is also called on tensors with other scales or zero points, in "
            "this model or in another, but it can follow only one input quantizer. Use a new "
            "FakeQuant or Quantized for each call, or save this model and load it."
        )


def _leaves_the_grid(call: Call) -> bool:
    """Returns whether the call is to an unwrapped layer that computes floats from integers."""
    if isinstance(call.operation, Quantized | FakeQuant | keras.Model):
        return False
    makes_floats = any(is_float(y) and _links.source_of(y) is None for y in call.outputs)
    is_inert = effective_row(call.operation).is_inert
    return makes_floats and not is_inert and any(map(_links.source_of, call.inputs))
