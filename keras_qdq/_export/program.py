"""A model as every format sees it: named inputs and outputs, and the layers' trained grids."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from keras_qdq._export.result import ExportError
from keras_qdq._internals import keras_api
from keras_qdq._schemes import stored_activations
from keras_qdq.layers import _links
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._probe import Probe, probing
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._quantizer import Quantizer
from keras_qdq.layers._weight_quantizer import WeightQuantizer
from keras_qdq.ops._layer_ops import IntFormat
from keras_qdq.ops._library import stock_ops


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A trained grid, in signed integers. `scale` has no axis, or one entry per channel."""

    name: str
    """Unique within a trace, and the same in every trace of one model."""
    layer: str
    format: IntFormat
    scale: np.ndarray
    zero_point: np.ndarray

    @property
    def num_bits(self) -> int:
        return (self.format.quant_max - self.format.quant_min).bit_length()

    @property
    def dtype(self) -> type[np.signedinteger]:
        return np.int8 if self.num_bits <= 8 else np.int16

    def equals(self, other: "Grid") -> bool:
        return (
            self.dtype == other.dtype
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero_point, other.zero_point)
        )

    def integers(self, values: np.ndarray, axis: int = -1) -> np.ndarray:
        shape = [-1 if a == axis % max(values.ndim, 1) else 1 for a in range(values.ndim)]
        scale, zero = (v.reshape(shape) if v.ndim else v for v in (self.scale, self.zero_point))
        rounded = np.rint(values.astype(np.float32) / scale) + zero
        return np.clip(rounded, self.format.quant_min, self.format.quant_max).astype(self.dtype)


class Grids:
    """Reads grids in the order in which a trace meets them, and names them."""

    def __init__(self, program: "Program") -> None:
        self._program = program
        self._seen: collections.Counter[str] = collections.Counter()
        self._wrappers = {id(q): w for w in program.wrappers for q in w.weight_quantizers}

    def of_activation(self, quantizer: FakeQuant) -> Grid:
        with tf.init_scope():
            layer = self._program.owner(quantizer)
            return self.make(layer, "output", quantizer.format, *quantizer.grid())

    def of_weight(self, quantizer: WeightQuantizer) -> tuple[tf.Tensor, Grid]:
        """The rounded weight, as an eager tensor, and its grid."""
        wrapper = self._wrappers[id(quantizer)]
        with tf.init_scope():
            weight = next(weight for q, weight in wrapper.rounded_weights() if q is quantizer)
            rounded, _, scale, zero_point = quantizer.apply(weight)
        layer = wrapper.source_path()
        return rounded, self.make(layer, "weight", quantizer.format, scale, zero_point)

    def make(self, layer: str, role: str, fmt: IntFormat, scale: Any, zero_point: Any) -> Grid:
        name = f"{layer}:{role}"
        self._seen[name] += 1
        name += f"_{self._seen[name] - 1}" if self._seen[name] > 1 else ""
        shift = (fmt.quant_max + 1) // 2 if fmt.quant_min == 0 else 0
        signed = dataclasses.replace(
            fmt, quant_min=fmt.quant_min - shift, quant_max=fmt.quant_max - shift
        )
        zero_point = np.asarray(np.asarray(zero_point).astype(np.int64) - shift)
        return Grid(name, layer, signed, np.asarray(scale, np.float32), zero_point)


class Program:
    """The inference of `model`, as a function from a list of tensors to a list of tensors."""

    def __init__(self, model: keras.Model, sample: Any, batch_size: int | None) -> None:
        self.model = model
        self.wrappers = layers_of(model, Quantized)
        self._owners = {
            id(quantizer): wrapper.source_path()
            for wrapper in self.wrappers
            for quantizer in (*wrapper.weight_quantizers, *wrapper.output_quantizers)
        }
        self._structure = _input_structure(model, sample)
        self.input_names = _names(self._structure, "input", [x.name for x in _symbols(model)[0]])
        self.input_specs = [
            tf.TensorSpec((batch_size or x.shape[0], *x.shape[1:]), x.dtype)
            for x in keras.tree.flatten(self._structure)
        ]
        self.output_names: list[str] = []

    def owner(self, quantizer: Quantizer) -> str:
        """The layer by which users know a quantizer."""
        return self._owners.get(id(quantizer)) or str(quantizer.name)

    def __call__(self, probe: Probe | None, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        packed = keras.tree.pack_sequence_as(self._structure, inputs)
        with probing(probe) if probe else contextlib.nullcontext():
            outputs = self.model(packed, training=False)
        layer_names = [keras_api.producer_name(y) for y in _symbols(self.model)[1]]
        self.output_names = _names(outputs, "output", layer_names)
        return list(keras.tree.flatten(outputs))

    def trace(
        self, probe: Probe, finish: Callable[[tf.Tensor], tf.Tensor] = tf.identity
    ) -> tf.types.experimental.ConcreteFunction:
        """A graph of stock ops, with one argument per input. `finish` is applied to each output."""

        def infer(*inputs: tf.Tensor) -> list[tf.Tensor]:
            return [finish(y) for y in self(probe, list(inputs))]

        with stock_ops():
            return tf.function(infer, autograph=False).get_concrete_function(*self.input_specs)

    def output_steps(self) -> list[float | None]:
        """The scale of each output that is known to have one."""
        sources = [_links.source_of(y) for y in _symbols(self.model)[1]]
        scales = [source.scale() if source else None for source in sources]
        steps = [None if scale is None else float(scale) for scale in scales]
        return steps or [None] * len(self.output_names)

    def blame(self, scoped_name: str) -> tuple[str, bool]:
        """The layer that made a graph node, and whether a rule or scheme asked it to be float."""
        wrappers = {wrapper.name: wrapper for wrapper in reversed(self.wrappers)}
        parts = scoped_name.replace(";", "/").split("/")
        stems = [name for part in parts for name in (part, part.rpartition("_")[0])]
        # TensorFlow numbers a scope that is entered again, so `dense_1` may be the layer `dense`.
        if wrapper := next((wrappers[name] for name in stems if name in wrappers), None):
            placement, scheme = wrapper.placement, wrapper.scheme
            if placement.float_reason:
                return wrapper.source_path(), placement.float_by_rule
            keeps_weights = scheme.weights is None and bool(wrapper.linear())
            return wrapper.source_path(), keeps_weights or not stored_activations(scheme)
        known = {layer.name for layer in layers_of(self.model, keras.Layer)} - {self.model.name}
        name = next((name for name in reversed(stems) if name in known), parts[-1])
        return name, not layers_of(self.model, FakeQuant)

    def check_trained(self) -> None:
        for quantizer in layers_of(self.model, Quantizer):
            layer = self.owner(quantizer)
            if not np.asarray(quantizer.enabled):
                raise ExportError(
                    f"Quantization is switched off in layer {layer!r}. "
                    "Call `keras_qdq.set_quantization(model, True)` first."
                )
            if isinstance(quantizer, FakeQuant) and not (
                quantizer.built and np.all(quantizer.scale > 0)
            ):
                raise ExportError(
                    f"Layer {layer!r} has no range, because it has seen no data. "
                    "Call `keras_qdq.calibrate(model, data)`, or train the model first. A "
                    "subclassed model trains its ranges only if its `call` takes `training`."
                )
        for layer in self.wrappers:
            for weight in layer.weights:
                if not np.isfinite(np.asarray(weight)).all():
                    raise ExportError(
                        f"Layer {layer.source_path()!r} has NaN or infinite values in its "
                        f"{weight.name}. Go back to a checkpoint from before training diverged."
                    )


def check_grid(trained: Grid, scale: np.ndarray, zero_point: np.ndarray) -> None:
    """Raises unless what a file holds is the trained grid, bit for bit."""
    pairs = {"scale": (trained.scale, scale), "zero point": (trained.zero_point, zero_point)}
    for what, (expected, found) in pairs.items():
        if not np.array_equal(expected.ravel(), found.ravel()):
            raise ExportError(
                f"The file has another {what} for layer {trained.layer!r} than training had: "
                f"{found.ravel()[:4]} and not {expected.ravel()[:4]}. Export again; if that does "
                "not help, keep the layer in float with Rule(name, None) and report the bug."
            )


def check_activation_format(quantizer: FakeQuant, grid: Grid, runtime: str) -> None:
    """Refuses what an integer runtime would compute in another way than training did."""
    fmt = quantizer.format
    if quantizer.axis is not None:
        lack, cure = "per-channel activations", "Use one range per tensor"
    elif fmt.quant_max - fmt.quant_min not in (2**8 - 1, 2**16 - 1):
        narrow = " narrow-range" if quantizer.narrow_range else ""
        lack = f"{quantizer.num_bits}-bit{narrow} activations"
        cure = "Use 8 or 16 bits with the full range, as the scheme 'w4a8' does"
    elif fmt.round_mode != "HALF_TO_EVEN":
        lack, cure = f"round_mode={fmt.round_mode!r}", "Use 'HALF_TO_EVEN'"
    else:
        return
    raise ExportError(
        f"Layer {grid.layer!r} has {lack}, which {runtime} does not have. {cure}, "
        "or export with format='saved_model'."
    )


@contextlib.contextmanager
def as_deployed(model: keras.Model) -> Iterator[None]:
    """Runs `model` in float32 and with recurrences unrolled, and then puts it back as it was."""
    with contextlib.ExitStack() as undo:

        def change(layer: keras.Layer, attribute: str, value: Any) -> None:
            undo.callback(setattr, layer, attribute, getattr(layer, attribute))
            setattr(layer, attribute, value)

        for layer in layers_of(model, keras.Layer):
            if layer.dtype_policy.name.startswith("mixed_"):
                change(layer, "dtype_policy", "float32")
            if not isinstance(layer, keras.layers.RNN):
                continue
            if _has_fixed_length(layer):
                change(layer, "unroll", True)
            for rate in {"dropout", "recurrent_dropout"} & vars(layer.cell).keys():
                change(layer.cell, rate, 0.0)  # Keras draws the masks in inference too.
        yield


def _has_fixed_length(layer: keras.layers.RNN) -> bool:
    config = layer.get_build_config() or {}
    shape = config.get("input_shape") or config.get("shapes_dict", {}).get("sequences_shape")
    return shape is not None and shape[1] is not None


def _symbols(model: keras.Model) -> tuple[list[keras.KerasTensor], list[keras.KerasTensor]]:
    return getattr(model, "inputs", []), getattr(model, "outputs", [])


def _input_structure(model: keras.Model, sample: Any) -> Any:
    if inputs := _symbols(model)[0]:
        return inputs[0] if isinstance(model, keras.Sequential) else model.input
    if sample is None:
        raise ExportError(
            f"Model {model.name!r} is subclassed or not built, so it does not know its inputs. "
            "Pass some data as `verify=`."
        )

    def symbol(array: np.ndarray) -> keras.KerasTensor:
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        return keras.KerasTensor((None, *array.shape[1:]), dtype)

    return keras.tree.map_structure(symbol, sample)


def _names(structure: Any, role: str, layer_names: list[str]) -> list[str]:
    """A name for each tensor: its dict key, or else its layer's name, or else a number."""
    names: list[str] = []
    for number, (path, _) in enumerate(keras.tree.flatten_with_path(structure)):
        name = path[0] if len(path) == 1 and isinstance(path[0], str) else None
        name = name or (layer_names[number] if layer_names else None) or f"{role}_{number}"
        names.append(f"{name}_{number}" if name in names else name)
    return names
