"""Builds the quantized model from fused groups, adding wrappers and any missing quantizers."""

import collections
import dataclasses
import functools
import numbers
import re
from collections.abc import Hashable
from typing import Any

import keras
import numpy as np

from keras_qdq import _schemes
from keras_qdq._catalog.inert import HalfCast
from keras_qdq._catalog.parts import Holder, policy_for
from keras_qdq._catalog.registry import operation_name, row_of
from keras_qdq._catalog.rows import INERT, MOVES, Range, Row, is_float
from keras_qdq._catalog.selecting import ArgExtreme, OnOneGrid, is_comparison
from keras_qdq._catalog.softmax import masks_out
from keras_qdq._catalog.tables import TableHead, Weight
from keras_qdq._formats import SMALL_INTEGERS, IntType
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import Call
from keras_qdq._rewrite import loops, masks
from keras_qdq._rewrite.flatten import FlatModel
from keras_qdq._rewrite.fusion import Group, fuse
from keras_qdq._rewrite.graph import Values, calls_behind, substitute, tensors_in
from keras_qdq._rewrite.masks import FlatMasks
from keras_qdq._rewrite.moves import FOR_FLOAT, Moves
from keras_qdq._rewrite.naming import LayerNames
from keras_qdq._rewrite.origin import CallOrigin
from keras_qdq._rewrite.unrounded import RAW, find_unrounded
from keras_qdq._schemes import FLOAT, QuantSpec, Scheme, stored_activations, widened, with_role
from keras_qdq.layers import _links
from keras_qdq.layers._block import QuantizedBlock
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._plan import Placement
from keras_qdq.layers._planning import has_kernels, holding_whole_numbers
from keras_qdq.layers._quantized import Quantized
from keras_qdq.layers._recurrence import Entry, Recurrence

_SHARES = Row(Range.OPERANDS, makes_values=True)
"""The traits of a reader that must share one range with its operand."""


def assemble(flat: FlatModel, groups: list[Group], output_names: list[str]) -> tuple[Any, Any]:
    """Returns the inputs and outputs of the quantized model."""
    assembler = _Assembler(flat, groups)
    for group in groups:
        assembler.add(group)
    outputs = substitute(flat.graph.outputs, assembler.output_for)
    outputs = assembler.masks.with_masks(outputs, flat.output_masks)
    assembler.names.settle(zip(keras.tree.flatten(outputs), output_names, strict=False))
    assembler.label_weights()
    return assembler.inputs, outputs


def copy_inputs(inputs: Any) -> Any:
    """Returns new model inputs with the same names and structure."""

    def copy(x: keras.KerasTensor) -> keras.KerasTensor:
        return keras.layers.InputLayer.from_config(keras_api.input_layer(x).get_config()).output

    return substitute(inputs, copy)


class _Assembler:
    def __init__(self, flat: FlatModel, groups: list[Group]) -> None:
        self.flat = flat
        self.inputs = copy_inputs(flat.inputs)
        self.values = Values()
        self.values.bind(flat.inputs, self.inputs)
        self.masks = FlatMasks(self._compute_mask)
        self._unrounded = find_unrounded(flat)
        self._producers = {id(y): call for call in flat.graph.calls for y in call.outputs}
        self._moves = Moves(flat, self._unrounded.calls)
        heads = [group.head.operation for group in groups]
        self._tied_tables = {id(w) for x in heads if type(x) is TableHead for w in _tables_of(x)}
        self._sites = collections.Counter(self._wrapper_key(group) for group in groups)
        self._sites_used: collections.Counter[int] = collections.Counter()
        self._wrappers: dict[Hashable, Quantized] = {}
        self._inner_wrappers: list[Quantized] = []
        self._rounded: dict[tuple[int, QuantSpec, bool], keras.KerasTensor] = {}
        self.names = LayerNames(self.inputs)

    def add(self, group: Group) -> None:
        call, origin = group.head, self.flat.origin(group.head)
        # This call computes a mask, and was added earlier when the mask was needed.
        if call.outputs[0] in self.values:
            return
        layer, arguments = call.operation, self.values[call.args, call.kwargs]
        if isinstance(layer, loops.FlatLoop):
            self.values.bind(call.outputs, self._add_loop(layer, origin, *arguments[0]))
            return
        if group.is_folded:
            x = arguments[0][0]
            self.values.bind(group.outputs, x if is_float(x) else keras.ops.cast(x, layer.dtype))
            return
        given_masks = self.flat.masks_of(call).inputs
        has_right_masks = all(map(self.masks.carries, tensors_in(arguments), given_masks))
        row = INERT if origin.is_identity else row_of(layer)
        scheme, placement = self._scheme_of(call, row), self._placement(group, row)
        if row and not row.is_inert and stored_activations(scheme):
            if self._moves.stays_float(call) and not _is_on_one_grid(row.operands(*arguments)):
                scheme, changes = FLOAT, {"float_reason": FOR_FLOAT, "float_by_rule": True}
            else:
                arguments, scheme, changes = self._round_operands(call, row, scheme, *arguments)
            placement = dataclasses.replace(placement, **changes)  # type: ignore[arg-type]
        elif spec := stored_activations(origin.scheme):
            arguments = self._ready_to_compare(call, spec, *arguments)
        if group.batch_norm or masks.reads_masks(layer):
            only_strip = not masks.reads_attributes(layer)  # Any other mask is an argument.
            arguments = self.masks.with_masks(arguments, given_masks, only_strip=only_strip)
            has_right_masks = True
        args, kwargs = arguments
        if _needs_wrapper(group, row, scheme, placement):
            layer = self._wrapper(group, scheme, placement)
            site = self._sites_used[id(layer)]
            self._sites_used[id(layer)] += 1
            kwargs = {**kwargs, "site": site} if site else kwargs
        elif operation_name(layer) in ("Cast", "ConvertToTensor") and _is_half(call.outputs[0]):
            layer = HalfCast(dtype=policy_for(call.outputs[0]))
        outputs = self.names.propose(layer, origin.name)(*args, **kwargs)
        self.values.bind(group.outputs, outputs)
        if has_right_masks:
            self.masks.note(outputs, self.flat.masks_of((call, *group.absorbed)[-1]).outputs)

    def _add_loop(
        self, loop: loops.FlatLoop, origin: CallOrigin, x: Any, given: Any, valid: Any
    ) -> Any:
        body, spec = loop.body, origin.scheme.activations
        assert spec is not None
        specs = loops.input_specs(body, spec)
        inner = _Assembler(body, groups := fuse(body))
        model = inner.as_loop_body(groups, specs, origin)
        self._inner_wrappers += inner.wrappers()
        layer = Recurrence(model, loop.options, origin.path or origin.name)
        for state, value in zip(layer.states, loop.state_values, strict=True):
            state.assign(value)
        operands = [
            v
            if isinstance(v, keras.KerasTensor)
            else self._constant(np.asarray(v), "float32", origin)
            for v in (x, *(given or ()))
        ]
        x, *given = (
            self._on_grid(v, own, _SHARES, origin) if is_float(v) else v
            for v, own in zip(operands, specs, strict=False)
        )
        return self.names.propose(layer, origin.name)(x, initial_state=given or None, valid=valid)

    def as_loop_body(
        self, groups: list[Group], specs: list[QuantSpec], loop: CallOrigin
    ) -> keras.Model:
        """Returns the model that a `Recurrence` runs. `specs` are for its frame and its states."""
        roles = ["input", *(f"state_{n}" for n in range(len(specs) - 1))]
        entered = []
        for x, spec, role in zip(self.inputs, specs, roles, strict=True):
            entry = Entry.from_spec(spec) if is_float(x) else keras.layers.Identity(dtype=x.dtype)
            entered.append(self.names.propose(entry, f"{loop.name}_{role}")(x))
        self.values.bind(self.flat.inputs, entered)
        for group in groups:
            self.add(group)
        y, *states = self.values[self.flat.graph.outputs]
        y = self._on_grid(y, specs[0], _SHARES, loop, "output")
        for n, role in enumerate(roles[1:]):
            states[n] = self._on_grid(states[n], specs[n + 1], _SHARES, loop, f"next_{role}")
        self.names.settle()
        return keras.Model(self.inputs, [y, *states, *entered], name="step")

    def output_for(self, y: keras.KerasTensor) -> keras.KerasTensor:
        """Returns the quantized model's output for `y`, rounded if its layer left that to a reader.

        Two kinds of results are left for their readers to round: that of a leading `Normalization`,
        and a slice of an input.
        """
        if (call := self._producers.get(id(y))) is None:
            return self.values[y]
        origin, is_raw = self.flat.origin(call), self._unrounded.calls.get(call) == RAW
        is_normalized = is_raw and isinstance(call.operation, keras.layers.Normalization)
        is_slice = (row_of(call.operation) or INERT).slices and self._is_from_input(y)
        if (is_normalized or is_slice) and (spec := stored_activations(origin.scheme)):
            return self._on_grid(self.values[y], spec, Row(), origin, "output")
        return self.values[y]

    def _is_from_input(self, x: keras.KerasTensor) -> bool:
        """Whether a float tensor of the flat graph is an input or a slice of one, with no ids."""
        while is_float(x) and (call := self._producers.get(id(x))):
            row, is_integer = (
                row_of(call.operation),
                stored_activations(self.flat.origin(call).scheme),
            )
            if not (row and (row.slices or row.is_inert) and is_integer):
                return False
            x = call.inputs[0]
        return is_float(x) and id(x) not in self._unrounded.ids

    def _ready_to_compare(self, call: Call, spec: QuantSpec, args: Any, kwargs: Any) -> Any:
        """Returns the arguments of a comparison on one grid, since a device compares codes."""
        origin, tensors = self.flat.origin(call), tensors_in(args)
        if isinstance(call.operation, ArgExtreme) and self._is_from_input(call.inputs[0]):
            return (self._on_grid(args[0], spec, MOVES, origin),), kwargs
        if not (
            is_comparison(call.operation) and len(tensors) == 2 and all(map(is_float, tensors))
        ):
            return args, kwargs
        if any(id(x) in self._unrounded.ids for x in call.inputs):
            return args, kwargs
        tensors = [self._on_grid(x, spec, MOVES, origin) for x in tensors]
        if _is_on_one_grid(tensors):
            return tuple(tensors), kwargs
        name = f"{origin.name}_operands"
        placement = Placement(path=origin.path or origin.name, apart=(0, 1))
        layer = OnOneGrid(dtype=policy_for(tensors[0]), name="operands")
        wrapper = Quantized(layer, origin.scheme, placement=placement, name=name)
        return tuple(self.names.propose(wrapper, name)(*tensors)), kwargs

    def wrappers(self) -> list[Quantized]:
        return [*self._wrappers.values(), *self._inner_wrappers]

    def _compute_mask(self, mask: keras.KerasTensor) -> keras.KerasTensor:
        producers = self.flat.producers
        for call in calls_behind(
            mask, lambda x: None if x in self.values else producers.get(id(x))
        ):
            self.add(Group(call))
        return self.values[mask]

    def _scheme_of(self, call: Call, row: Row | None) -> Scheme:
        layer, scheme = call.operation, self.flat.origin(call).scheme
        # A slice of a float tensor is rounded after slicing, to a range of its own.
        if row is None or row.slices or call in self._unrounded.calls or not _makes_floats(call):
            return FLOAT
        if scheme.weights and self._tied_tables.intersection(map(id, _tables_of(layer))):
            # If each holder of a tied table learned its own range, the ranges would diverge.
            weights = dataclasses.replace(scheme.weights, learn_range=False)
            scheme = dataclasses.replace(scheme, weights=weights)
        # A scheme that rounds only weights leaves traced biases and gains in float.
        is_vector = isinstance(layer, Weight) and len(layer.shape) < 2
        return FLOAT if is_vector and not stored_activations(scheme) else scheme

    def _round_operands(
        self, call: Call, row: Row, scheme: Scheme, args: Any, kwargs: Any
    ) -> tuple[Any, Scheme, dict[str, Any]]:
        """Returns the arguments on grids, the scheme still to apply, and the placement changes."""
        layer, origin = call.operation, self.flat.origin(call)
        assert scheme.activations is not None
        spec = self._moves.widest_need(call, scheme.activations)
        if row.range is Range.OPERANDS and origin.loop is None and not row.makes_values:
            spec = _keeping_cell_bits(spec, row.operands(args, kwargs))
        scheme = dataclasses.replace(scheme, activations=spec)
        ids = {id(self.values[call.inputs[n]]) for n in self._unrounded.id_operands.get(call, ())}
        if operation_name(layer) or row.takes_constants:
            args = self._with_tensor_operands(row, args, call.outputs[0].dtype, origin)
        elif row.makes_values and getattr(args[0], "dtype", None) in SMALL_INTEGERS:
            args = (_cast(args[0], call.outputs[0]), *args[1:])
        if operation_name(layer) == "Where" and masks_out(row, args, kwargs):
            args = self._without_sentinels(call, args)
        operands = [x for x in row.operands(args, kwargs) if id(x) not in ids]
        if row.fills and not operands:
            scheme = dataclasses.replace(scheme, activations=holding_whole_numbers(spec))
        reader = _SHARES if masks_out(row, args, kwargs) else row
        rounded = {id(x): self._on_grid(x, origin.reads or spec, reader, origin) for x in operands}
        args, kwargs = substitute((args, kwargs), lambda x: rounded.get(id(x), x))
        if row.range is not Range.OPERANDS:
            return (args, kwargs), scheme, {}
        sources = [_links.source_of(x) for x in rounded.values()]
        only_moves = row.only_moves(args, kwargs)
        if only_moves and len(sources) == 1:  # Moving the values of one operand needs no wrapper.
            return (args, kwargs), FLOAT, {"rounds_output": False}
        is_one_grid = only_moves and _is_on_one_grid(list(rounded.values()))
        may_widen = not (is_one_grid or row.makes_values or reader is _SHARES)
        apart = self._operands_apart(call, row.operands(args, kwargs), rounded) if may_widen else ()
        is_shared = not apart and all(_links.can_share(source, spec) for source in sources)
        return (
            (args, kwargs),
            scheme,
            {"rounds_output": not (only_moves and is_shared), "apart": apart},
        )

    def _without_sentinels(self, call: Call, args: Any) -> Any:
        """Zeroes what a `where` masks out before rounding, if it may be a sentinel like -999."""
        if self._unrounded.ids.isdisjoint(map(id, call.inputs)):
            return args
        condition, *choices = args
        zeroed = (x if isinstance(x, keras.KerasTensor) else 0.0 for x in choices)
        y = keras.ops.where(condition, *zeroed)
        return condition, *(y if isinstance(x, keras.KerasTensor) else x for x in choices)

    def _operands_apart(
        self, call: Call, operands: list[Any], rounded: dict[int, Any]
    ) -> tuple[int, ...]:
        """Returns the positions of the operands that must not widen to a shared range.

        Other layers read these operands too, or they are the states of a loop.
        """
        wanted_elsewhere = {
            id(rounded.get(id(self.values[x])))
            for x in call.inputs
            if self._moves.has_other_readers(x)
        }

        def is_state(x: keras.KerasTensor) -> bool:
            sharing = getattr(getattr(_links.source_of(x), "last", None), "sharing", None)
            return sharing is not None and any(isinstance(q, Entry) for q in sharing.group)

        return tuple(n for n, x in enumerate(operands) if id(x) in wanted_elsewhere or is_state(x))

    def _placement(self, group: Group, row: Row | None) -> Placement:
        call, origin = group.head, self.flat.origin(group.head)
        reason, is_wanted = None, False
        compares = row is None and any(map(is_float, call.inputs))
        is_raw = self._unrounded.calls.get(call) == RAW
        if not origin.training_only and row != INERT:
            computes = row is not None and row.range is not Range.OPERANDS
            if origin.inner:
                reason = origin.float_reason
            elif origin.scheme == FLOAT and origin.rule is not None:
                if _makes_floats(call) or compares:
                    reason, is_wanted = "a rule says so", True
            elif is_raw and _makes_floats(call):
                reason, is_wanted = RAW, True
            elif origin.reads_mask and (compares or call in self._unrounded.calls):
                reason, is_wanted = "it reads a mask of floats", True
            elif _makes_floats(call) and _is_affected(call.operation, origin.scheme):
                is_wanted = computes and call in self._unrounded.calls
                reason = self._unrounded.calls[call] if is_wanted else origin.float_reason
        return dataclasses.replace(
            group.placement,
            path=origin.path or origin.name,
            sites=self._sites[self._wrapper_key(group)],
            prepares_input=bool(
                is_raw and row and (row.view or row.only_moves(call.args, call.kwargs))
            ),
            training=group.placement.training if group.batch_norm else origin.training,
            is_identity=origin.is_identity,
            float_reason=reason,
            float_by_rule=is_wanted,
            divisors=self._unrounded.divisors.get(call, ()),
        )

    def _wrapper_key(self, group: Group) -> Hashable:
        call, row = group.head, row_of(group.head.operation)
        if row and row.range is Range.OPERANDS and not (row.makes_values or row.weights):
            return call  # Each call shares ranges with its own operands.
        return id(call.operation), self.flat.origin(call).variant(), call in self._unrounded.calls

    def _wrapper(self, group: Group, scheme: Scheme, placement: Placement) -> Quantized:
        key = self._wrapper_key(group)
        if key not in self._wrappers:
            origin = self.flat.origin(group.head)
            cls = (
                functools.partial(QuantizedBlock, inner=origin.inner) if origin.inner else Quantized
            )
            self._wrappers[key] = cls(
                group.head.operation,
                scheme,
                batch_norm=group.batch_norm,
                placement=placement,
                name=origin.name,
            )
        return self._wrappers[key]

    def label_weights(self) -> None:
        """Records in each wrapper which of the source's weights it holds, and which it shares."""
        indices = {id(weight): n for n, weight in enumerate(self.flat.weights)}
        held = {wrapper: wrapper.float_weights() for wrapper in self.wrappers()}
        holders = collections.Counter(id(w) for weights in held.values() for w in weights)
        for wrapper, weights in held.items():
            wrapper.placement = dataclasses.replace(
                wrapper.placement,
                source_weights=tuple(indices.get(id(weight)) for weight in weights),
                source_count=len(self.flat.weights),
                tied=tuple(n for n, weight in enumerate(weights) if holders[id(weight)] > 1),
            )

    def _on_grid(
        self,
        x: keras.KerasTensor,
        spec: QuantSpec,
        row: Row,
        reader: CallOrigin,
        role: str = "input",
    ) -> keras.KerasTensor:
        """Returns `x` after a new quantizer, unless `x` already has a grid its reader can use."""
        source = _links.source_of(x)
        # The integer kernel has one grid for its input and output, so that grid can't be fixed.
        if row.makes_values:
            if _links.can_share(source, spec):
                return x
        elif source and (row.range is Range.OPERANDS or _links.is_readable(source, spec)):
            return x
        is_optional = bool(source and not (row.makes_values or _links.widens_alike(source, spec)))
        if (key := (id(x), spec, is_optional)) not in self._rounded:
            call = keras_api.producer(x)
            # An input may have any name, but a layer's name must be a valid scope name.
            stem = (
                re.sub(r"[^A-Za-z0-9.>-]", "_", x.name) if call is None else f"{reader.name}_{role}"
            )
            name = f"{stem}_quantizer"
            whole = None if row.makes_values else _links.whole_numbers_behind(x)
            fixed = _fixed_range(whole.format.element, spec) if whole else {}
            quantizer = FakeQuant.from_spec(spec, name=name, is_optional=is_optional, **fixed)
            quantizer.arrival.reader = reader.path or reader.name
            self._rounded[key] = self.names.propose(quantizer, name)(x)
            self.masks.pass_on(x, self._rounded[key])
        return self._rounded[key]

    def _with_tensor_operands(self, row: Row, args: Any, dtype: str, reader: CallOrigin) -> Any:
        """Turns the constants and integers in arithmetic into float tensors, which get grids."""
        is_arithmetic = row.range is Range.OWN and row.function is None

        def convert(value: Any) -> Any:
            if isinstance(value, keras.KerasTensor):
                if is_float(value) or not is_arithmetic:
                    return value
                return keras.ops.cast(value, dtype)
            is_array = hasattr(value, "shape") and (is_arithmetic or is_float(value))
            if is_array and not is_arithmetic and len(value.shape) == 0:
                return float(value)
            if not (is_array or (is_arithmetic and isinstance(value, numbers.Real))):
                return value
            return self._constant(np.asarray(value), dtype, reader)

        return keras.tree.map_structure(convert, args)

    def _constant(self, value: np.ndarray, dtype: str, reader: CallOrigin) -> keras.KerasTensor:
        policy = policy_for(keras.KerasTensor((), dtype))
        weight = Weight(shape=value.shape, learns=False, dtype=policy, name="constant")
        placement, name = Placement(path=f"{reader.path}/constant"), f"{reader.name}_constant"
        wrapper = Quantized(weight, reader.scheme, placement=placement, name=name)
        tensor = self.names.propose(wrapper, name)(keras.tree.flatten(self.inputs)[0])
        weight.value.assign(value.astype(weight.value.dtype))
        return tensor


def _is_on_one_grid(operands: list[keras.KerasTensor]) -> bool:
    sources = set(map(_links.source_of, operands))
    return len(sources) <= 1 and None not in sources


def _keeping_cell_bits(spec: QuantSpec, operands: list[keras.KerasTensor]) -> QuantSpec:
    """Returns a spec that keeps a 16-bit state at 16 bits when it is packed with 8-bit ones."""
    roles = [source.last.role for source in map(_links.source_of, operands) if source]
    wider = [with_role(widened(spec), r) for r in roles if r and r.kind in ("cell", "state")]
    return spec if _schemes.role_of(spec) else loops.widest([spec, *wider])


def _fixed_range(whole: IntType, spec: QuantSpec) -> dict[str, Any]:
    """Returns quantizer options that keep each integer of `whole` exact, if `spec` allows that."""
    element = _schemes.spec_format(spec).element
    if spec.learn_range or spec.per_channel or spec.narrow_range or whole.num_bits > spec.num_bits:
        return {}
    low, high = float(whole.quant_min), float(whole.quant_max)
    if spec.symmetric:
        step = (high + 1) / (element.quant_max + 1)
        low, high = element.quant_min * step, element.quant_max * step
        if step > 1:
            return {}
    elif whole.num_bits < spec.num_bits:
        return {}
    return {"initial_range": (low, high), "is_fixed": True}


def _tables_of(layer: keras.Operation) -> list[keras.Variable]:
    return layer.weights if isinstance(layer, keras.layers.Embedding) else []


def _is_half(x: keras.KerasTensor) -> bool:
    return x.dtype in ("float16", "bfloat16")


def _cast(x: keras.KerasTensor, like: keras.KerasTensor) -> keras.KerasTensor:
    return HalfCast(dtype=policy_for(like))(x) if _is_half(like) else keras.ops.cast(x, like.dtype)


def _makes_floats(call: Call) -> bool:
    return any(map(is_float, call.outputs))


def _is_affected(layer: keras.Operation, scheme: Scheme) -> bool:
    """Whether `scheme` asks for anything that `layer` would lack if it stayed float."""
    return bool(stored_activations(scheme) or (scheme.weights and has_kernels(layer)))


def _needs_wrapper(group: Group, row: Row | None, scheme: Scheme, placement: Placement) -> bool:
    layer = group.head.operation
    if group.absorbed or placement.float_reason or placement.is_identity:
        return True
    # A wrapper also freezes batch norm, restores tied weights, and names a layer that is not ours.
    is_special = row is None or row.view or row.range is Range.WEIGHT or isinstance(layer, Holder)
    if isinstance(layer, keras.Layer) and (is_special or placement.training is not None):
        return True
    return scheme != FLOAT and row != INERT
