"""From fused groups to the quantized model: wrappers, and quantizers where a tensor lacks one."""

import collections
import dataclasses
import numbers
from typing import Any

import keras
import numpy as np

from keras_qdq._internals import keras_api
from keras_qdq._rewrite.flatten import FlatModel
from keras_qdq._rewrite.fusion import Group
from keras_qdq._rewrite.graph import Values, substitute
from keras_qdq._rewrite.origin import Origin
from keras_qdq._schemes import FLOAT, QuantSpec, Scheme, stored_activations
from keras_qdq.layers import _links, _primitives, _table
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._placement import Placement
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._table import Range, Row


def assemble(flat: FlatModel, groups: list[Group], output_names: list[str]) -> tuple[Any, Any]:
    """The inputs and outputs of the quantized model."""
    assembler = _Assembler(flat, groups)
    for group in groups:
        assembler.add(group)
    outputs = assembler.values[flat.graph.outputs]
    masks = assembler.values[flat.output_masks]
    flat_outputs = [
        x if mask is None or keras_api.get_mask(x) is not None else _primitives.WithMask()(x, mask)
        for x, mask in zip(keras.tree.flatten(outputs), masks, strict=True)
    ]
    assembler.name_layers(flat_outputs, output_names)
    return assembler.inputs, keras.tree.pack_sequence_as(outputs, flat_outputs)


def copy_inputs(inputs: Any) -> Any:
    """New model inputs, with the same names and structure."""

    def copy(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.InputLayer.from_config(keras_api.input_layer(x).get_config()).output

    return substitute(inputs, copy)


class _Assembler:
    def __init__(self, flat: FlatModel, groups: list[Group]) -> None:
        self.flat = flat
        self.inputs = copy_inputs(flat.inputs)
        self.values = Values()
        self.values.bind(flat.inputs, self.inputs)
        self._index_movers = _index_movers(flat.graph.calls)
        self._sites = collections.Counter(id(group.head.operation) for group in groups)
        self._sites_used: collections.Counter[int] = collections.Counter()
        self._wrappers: dict[int, Quantized] = {}
        self._rounded: dict[tuple[int, QuantSpec], keras.KerasTensor] = {}
        self._names = {x.name for x in keras.tree.flatten(self.inputs)}
        self._wished_names: dict[int, tuple[keras.Operation, str]] = {}

    def add(self, group: Group) -> None:
        call, origin = group.head, self.flat.origin(group.head)
        layer, args, kwargs = call.operation, self.values[call.args], self.values[call.kwargs]
        row = _table.UNTOUCHED if origin.is_identity else _table.row_of(layer)
        makes_floats = any(map(_table.is_float, call.outputs))
        scheme = _scheme_for(layer, origin) if row and makes_floats else FLOAT
        # A slice of a float tensor is rounded after slicing, to a range of its own.
        if call in self._index_movers or _table.operation_name(layer) in ("GetItem", "Slice"):
            scheme = FLOAT
        rounds_output = True
        if row and row.range is not Range.UNTOUCHED and (spec := stored_activations(scheme)):
            if _table.operation_name(layer) or isinstance(layer, keras.layers.Concatenate):
                args = self._with_tensor_operands(row, args, call.outputs[0].dtype, origin)
            operands = _table.operands(row, layer, args, kwargs)
            rounded = {id(x): self._on_grid(x, spec, row, origin) for x in operands}
            args, kwargs = substitute((args, kwargs), lambda x: rounded.get(id(x), x))
            if row.range is Range.OPERANDS:
                sources = [_links.source_of(x) for x in rounded.values()]
                makes_values = row.makes_values or _table.fill_values(layer, args, kwargs)
                if len(sources) == 1 and not makes_values:
                    scheme = FLOAT  # Moving values needs no wrapper.
                is_one_grid = all(_links.can_share(source, spec) for source in sources)
                rounds_output = bool(makes_values) or not is_one_grid

        is_reported = makes_floats and not origin.training_only and not _is_inert(row)
        by_rule = is_reported and origin.scheme == FLOAT and origin.rule is not None
        reason = origin.float_reason if is_reported and _loses(layer, origin.scheme) else None
        placement = dataclasses.replace(
            group.placement,
            path=origin.path or origin.name,
            sites=self._sites[id(layer)],
            rounds_output=rounds_output,
            training=group.placement.training if group.batch_norm else origin.training,
            is_identity=origin.is_identity,
            float_reason="a rule says so" if by_rule else reason,
            float_by_rule=by_rule,
        )
        if _needs_wrapper(group, row, scheme, placement):
            layer = self._wrapper(group, scheme, placement)
            site = self._sites_used[id(layer)]
            self._sites_used[id(layer)] += 1
            kwargs = {**kwargs, "site": site} if site else kwargs
        self._wish(layer, origin.name)
        self.values.bind(group.outputs, layer(*args, **kwargs))

    def _wrapper(self, group: Group, scheme: Scheme, placement: Placement) -> Quantized:
        layer = group.head.operation
        if id(layer) not in self._wrappers:
            self._wrappers[id(layer)] = Quantized(
                layer,
                scheme,
                batch_norm=group.batch_norm,
                placement=placement,
                name=self.flat.origin(group.head).name,
            )
        return self._wrappers[id(layer)]

    def _on_grid(
        self, x: keras.KerasTensor, spec: QuantSpec, row: Row, reader: Origin
    ) -> keras.KerasTensor:
        """`x`, behind a new quantizer unless it has one that its reader can use."""
        source = _links.source_of(x)
        if row.makes_values:  # Its kernel has one grid for both ends, which a fixed one can't be.
            if _links.can_share(source, spec):
                return x
        elif source and (row.range is Range.OPERANDS or _links.fits(source.quantizer, spec)):
            return x
        if (id(x), spec) not in self._rounded:
            call = keras_api.producer(x)
            name = f"{x.name}_quantizer" if call is None else f"{reader.name}_input_quantizer"
            quantizer = self._wish(FakeQuant.from_spec(spec, name=name), name)
            self._rounded[id(x), spec] = quantizer(x)
        return self._rounded[id(x), spec]

    def _with_tensor_operands(self, row: Row, args: Any, dtype: str, reader: Origin) -> Any:
        """Turns the constants and integers in arithmetic into float tensors, which get grids."""
        is_arithmetic = row.range is Range.OWN and row.function is None

        def convert(value: Any) -> Any:
            if isinstance(value, keras.KerasTensor):
                if _table.is_float(value) or not is_arithmetic:
                    return value
                return keras.ops.cast(value, dtype)
            is_array = hasattr(value, "shape") and (is_arithmetic or _table.is_float(value))
            if is_array and not is_arithmetic and len(value.shape) == 0:
                return float(value)
            if not (is_array or (is_arithmetic and isinstance(value, numbers.Real))):
                return value
            return self._constant(np.asarray(value), dtype, reader)

        return keras.tree.map_structure(convert, args)

    def _constant(self, value: np.ndarray, dtype: str, reader: Origin) -> keras.KerasTensor:
        policy = f"mixed_{dtype}" if dtype in ("float16", "bfloat16") else dtype
        weight = _primitives.Weight(shape=value.shape, learns=False, dtype=policy, name="constant")
        placement, name = Placement(path=f"{reader.path}/constant"), f"{reader.name}_constant"
        wrapper = self._wish(Quantized(weight, reader.scheme, placement=placement, name=name), name)
        tensor = wrapper(keras.tree.flatten(self.inputs)[0])
        weight.value.assign(value.astype(weight.value.dtype))
        return tensor

    def _wish(self, layer: keras.Operation, name: str) -> keras.Operation:
        self._wished_names.setdefault(id(layer), (layer, name))
        return layer

    def name_layers(self, outputs: list[keras.KerasTensor], output_names: list[str]) -> None:
        """Makes all names unique. Losses go by the outputs' names, so those come first."""
        first = {}
        for output, name in zip(outputs, output_names, strict=False):
            if (call := keras_api.producer(output)) is not None:
                first[id(call.operation)] = call.operation, name
        rest = {key: wish for key, wish in self._wished_names.items() if key not in first}
        repeats: collections.Counter[str] = collections.Counter()
        for layer, wish in (*first.values(), *rest.values()):
            name = wish
            while name in self._names:
                repeats[wish] += 1
                name = f"{wish}_{repeats[wish]}"
            self._names.add(name)
            layer.name = name


def _index_movers(calls: list[keras_api.Call]) -> set[keras_api.Call]:
    """The calls that move floats which end up as indices. Rounding those would change them."""
    indices: set[int] = set()
    movers = set()
    for call in reversed(calls):
        layer, row = call.operation, _table.row_of(call.operation)
        is_cast = _table.operation_name(layer) == "Cast" and not _table.is_float(call.outputs[0])
        if row and row.range in _links.INHERITED and indices.intersection(map(id, call.outputs)):
            movers.add(call)
        if call in movers or is_cast or isinstance(layer, keras.layers.Embedding):
            indices.update(map(id, call.inputs))
    return movers


def _scheme_for(layer: keras.Operation, origin: Origin) -> Scheme:
    """The layer's scheme. If only weights are rounded, that leaves out traced biases and gains."""
    is_vector = isinstance(layer, _primitives.Weight) and len(layer.shape) < 2
    return FLOAT if is_vector and not stored_activations(origin.scheme) else origin.scheme


def _loses(layer: keras.Operation, scheme: Scheme) -> bool:
    """Whether staying float keeps from `layer` something that its scheme asks for."""
    return bool(stored_activations(scheme) or (scheme.weights and _table.weights_to_round(layer)))


def _is_inert(row: Row | None) -> bool:
    return row is not None and row.range is Range.UNTOUCHED


def _needs_wrapper(group: Group, row: Row | None, scheme: Scheme, placement: Placement) -> bool:
    layer = group.head.operation
    if group.absorbed or placement.float_reason or placement.is_identity:
        return True
    if not _table.is_layer(layer):
        return scheme != FLOAT and not _is_inert(row)
    # A wrapper also freezes batch norm, restores a tie, and gives a name to a layer not ours.
    if row is None or row.linear or row.range is Range.WEIGHT or placement.training is not None:
        return True
    return scheme != FLOAT and not _is_inert(row)
