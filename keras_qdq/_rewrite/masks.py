"""Tracks Keras's masks, which are attributes that layers read, set and clear as a model runs.

A symbolic call shows only part of what happens: attention also clears the masks of its inputs, a
nested model sets them, and a layer that returns its input shares every later change of that input's
mask. `SourceMasks` simulates all of this on the flat graph, and `FlatMasks` makes the quantized
model agree with the result.
"""

import collections
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias

import keras

from keras_qdq._catalog.inert import MaskOf, TrainingSwitch, WithMask
from keras_qdq._catalog.registry import MASK_READERS, is_custom, is_layer, row_of
from keras_qdq._catalog.rows import INERT, is_float
from keras_qdq._internals import keras_api
from keras_qdq._internals.keras_api import get_mask, set_mask
from keras_qdq._rewrite.graph import substitute, tensors_in
from keras_qdq._rewrite.origin import CallOrigin
from keras_qdq._rewrite.rehearsal import rehearse

Tensor: TypeAlias = keras.KerasTensor
Mask: TypeAlias = keras.KerasTensor | None


@dataclasses.dataclass(frozen=True)
class CallMasks:
    """The masks that a call's tensors have at the time of the call."""

    inputs: list[Mask]
    outputs: list[Mask]


def masks_in(structure: Any) -> list[Mask]:
    return [get_mask(x) for x in tensors_in(structure)]


def explicit_arguments(
    operation: keras.Operation, args: Any, kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Makes the first argument positional, and adds the masks that Keras would pass implicitly.

    Operations drop masks, so after flattening only an explicit mask is sure to arrive.
    """
    names = _parameters(operation)
    kwargs = dict(kwargs)
    args = args or (kwargs.pop(names[0]),)
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    tensors = {name: value for name, value in given.items() if tensors_in(value)}
    for name, value in tensors.items() if isinstance(operation, keras.Layer) else ():
        mask_name = "mask" if len(tensors) == 1 else f"{name}_mask"
        mask = keras.tree.map_structure(get_mask, value)
        if mask_name in names and given.get(mask_name) is None and tensors_in(mask):
            if mask_name in names[: len(args)]:
                args = tuple(mask if n == mask_name else given[n] for n in names[: len(args)])
            else:
                kwargs[mask_name] = mask
    return tuple(args), kwargs


def reads_attributes(operation: keras.Operation) -> bool:
    """Whether `operation` may look for a mask on its input tensor, and not among its arguments."""
    parts = operation, *keras_api.sublayers(operation)
    return is_custom(operation) or any(isinstance(part, tuple(MASK_READERS)) for part in parts)


def reads_masks(operation: keras.Operation) -> bool:
    takes_one = any(name.endswith("mask") for name in _parameters(operation))
    return is_layer(operation) and (takes_one or reads_attributes(operation))


def _parameters(operation: keras.Operation) -> list[str]:
    return list(inspect.signature(operation.call).parameters)


class SourceMasks:
    """Keeps on each symbolic tensor the mask that it would have at this point of the source."""

    def __init__(self, notes: list[str]) -> None:
        self._notes = notes
        self._aliases: dict[int, list[tuple[Tensor, str | None]]] = collections.defaultdict(list)
        """The other symbols of each tensor, with a layer's path if they match only in inference."""
        self._doubts: dict[int, tuple[Tensor, str]] = {}
        """The tensors whose mask depends on `training`, each with the layer that causes this."""

    def attach(self, x: Tensor, mask: Mask) -> None:
        pending: list[tuple[Tensor, str | None]] = [(x, None)]
        while pending:
            x, cause = pending.pop()
            if get_mask(x) is not mask:
                set_mask(x, mask)
                if cause:
                    self._doubts[id(x)] = x, cause
                pending += [(alias, cause or layer) for alias, layer in self._aliases[id(x)]]

    def check_reader(self, inputs: Any, reader: str) -> None:
        for cause in self._causes(inputs):
            self._notes.append(
                f"{reader}: in Keras, {cause!r} lets a mask get here in only one of training and "
                "inference. The quantized model always behaves as in inference. "
                "Pass the mask explicitly."
            )

    def follow(
        self,
        operation: keras.Operation,
        args: Any,
        kwargs: Any,
        outputs: Any,
        origin: CallOrigin,
        is_expanded: bool = False,
    ) -> None:
        """Applies the call's effects on masks that `compute_mask` does not declare."""
        flat, masks = keras.tree.flatten(outputs), masks_in((args, kwargs))
        if isinstance(operation, TrainingSwitch):
            set_mask(flat[0], masks[bool(origin.training)])
            if origin.training is None and (masks[0] is None) != (masks[1] is None):
                self._doubts[id(flat[0])] = flat[0], origin.path.rpartition("/")[0]
            return
        for cause in self._causes(args) if getattr(operation, "supports_masking", False) else ():
            self._doubts.update({id(y): (y, cause) for y in flat})
        is_masked = any(mask is not None for mask in masks)
        may_be_idle = row_of(operation) == INERT
        if is_custom(operation) or (is_masked and (may_be_idle or reads_attributes(operation))):
            self._follow_rehearsal(operation, args, kwargs, flat, origin, is_expanded)

    def declare(self, layer: keras.Operation, first: Any, mask: Any, outputs: Any) -> None:
        """Gives the outputs that have no mask yet the one that `layer.compute_mask` returns."""
        if not getattr(layer, "supports_masking", False):
            return
        declared = keras.tree.flatten(layer.compute_mask(first, mask))
        for output, mask in zip(keras.tree.flatten(outputs), declared, strict=False):
            if mask is not None and not self._causes(first):
                self._doubts.pop(id(output), None)
            if mask is not None and get_mask(output) is None:
                set_mask(output, mask)

    def _causes(self, structure: Any) -> set[str]:
        return {self._doubts[id(x)][1] for x in tensors_in(structure) if id(x) in self._doubts}

    def _follow_rehearsal(
        self,
        operation: Any,
        args: Any,
        kwargs: Any,
        outputs: list[Tensor],
        origin: CallOrigin,
        is_expanded: bool,
    ) -> None:
        if (run := rehearse(operation, args, kwargs, bool(origin.training))) is None:
            return
        for y, actual in zip(outputs, keras.tree.flatten(run.outputs), strict=False):
            mask = get_mask(actual)
            if mask is None or (given := run.symbol_for(mask)) is not None:
                set_mask(y, None if mask is None else given)
            elif get_mask(y) is None and not is_expanded:
                set_mask(y, MaskOf(shape=tuple(mask.shape))(y))
            if (x := run.symbol_for(actual)) is not None and x is not y:
                is_sure = origin.training is not None or "training" not in _parameters(operation)
                self._aliases[id(x)].append((y, None if is_sure else origin.path))
                self._aliases[id(y)].append((x, None if is_sure else origin.path))
        for x, stand_in in run.stand_ins:
            if get_mask(stand_in) is None:
                self.attach(x, None)


class FlatMasks:
    """Tracks the mask on each tensor of the quantized model, and corrects it for mask readers."""

    def __init__(self, compute: Callable[[Tensor], Tensor]) -> None:
        self._compute = compute
        self._carried: dict[int, tuple[Tensor, Tensor]] = {}
        self._corrected: dict[tuple[int, int], Tensor] = {}

    def carries(self, x: Tensor, mask: Mask) -> bool:
        if mask is None:
            return get_mask(x) is None
        return id(x) in self._carried and self._carried[id(x)][1] is mask

    def note(self, outputs: Any, masks: list[Mask]) -> None:
        """Records that any mask on these outputs is the right one."""
        for y, mask in zip(tensors_in(outputs), masks, strict=True):
            if mask is not None and get_mask(y) is not None:
                self._carried[id(y)] = y, mask

    def pass_on(self, x: Tensor, y: Tensor) -> None:
        if id(x) in self._carried:
            self.note(y, [self._carried[id(x)][1]])

    def with_masks(self, structure: Any, masks: list[Mask], *, only_strip: bool = False) -> Any:
        """Returns `structure` with each tensor carrying its entry of `masks`."""
        remaining = iter(masks)

        def correct(x: Tensor) -> Tensor:
            mask = next(remaining)
            if self.carries(x, mask) or (only_strip and mask is not None):
                return x
            if (key := (id(x), id(mask))) not in self._corrected:
                attached = () if mask is None else (self._compute(mask),)
                dtype = x.dtype if is_float(x) else None
                self._corrected[key] = WithMask(dtype=dtype)(x, *attached)
                self.note(self._corrected[key], [mask])
            return self._corrected[key]

        return substitute(structure, correct)
