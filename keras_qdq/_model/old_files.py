"""Reading weights that were saved when `quantize_model` built another graph for the same source.

Weight files and checkpoints know a layer only by its position. Where a correction has since added
or dropped layers that have no learned weights, the others are found again by name.
"""

import collections
import contextlib
import dataclasses
import difflib
import os
import re
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_qdq._internals.tf_api import SavedObject


@dataclasses.dataclass(frozen=True, eq=False)
class _Entry:
    """A layer with variables, in a file or in a model."""

    place: Any
    name: str
    has_float_weights: bool

    def kind(self) -> tuple[str, bool]:
        """Without the counters in Keras's names, which differ from run to run."""
        return re.sub(r"_\d+", "", self.name), self.has_float_weights

    def counters(self) -> list[int]:
        """Among layers of one kind, these keep their order from run to run."""
        return [int(n or 0) for n in re.findall(r"[^\d_]+(?:_(\d+))?", self.name)]

    def is_dispensable(self) -> bool:
        return not self.has_float_weights or self.kind()[0].endswith("_constant")


def _fits_by_position(saved: list[_Entry], present: list[_Entry]) -> bool:
    """Also if layers are named otherwise, but not if the same names come in another order."""
    places, kinds = (
        [[read(entry) for entry in side] for side in (saved, present)]
        for read in (lambda entry: (entry.place, entry.has_float_weights), _Entry.kind)
    )
    is_reordered = kinds[0] != kinds[1] and sorted(kinds[0]) == sorted(kinds[1])
    return places[0] == places[1] and not is_reordered


def _match(saved: list[_Entry], present: list[_Entry]) -> dict[_Entry, _Entry] | None:
    """The saved twin of each present layer that has one. None if this is another model."""
    by_kind: dict[Any, tuple[list[_Entry], ...]] = collections.defaultdict(lambda: ([], []))
    for side, entries in enumerate((saved, present)):
        for entry in sorted(entries, key=_Entry.counters):
            by_kind[entry.kind()][side].append(entry)
    twins: dict[_Entry, _Entry] = {}
    for old, new in by_kind.values():
        if len(old) == len(new):
            twins.update(zip(new, old, strict=True))
        elif not (old + new)[0].is_dispensable():
            return None
    # Where only some layers of a kind are left, their neighbours tell which.
    taken = set(twins.values())
    before = [entry if entry in taken else entry.kind() for entry in saved]
    after = [twins.get(entry) or entry.kind() for entry in present]
    for i, j, size in difflib.SequenceMatcher(None, before, after, False).get_matching_blocks():
        twins.update(zip(present[j : j + size], saved[i : i + size], strict=True))
    if missing := [e.name for e in present if e not in twins and not e.has_float_weights]:
        warnings.warn(
            f"These weights have no ranges for {missing}, which the model did not have when they "
            "were saved. Calibrate it, or train on with its ranges unfrozen.",
            stacklevel=2,
        )
    return twins


@contextlib.contextmanager
def rearranged_for(model: keras.Model, path: str | os.PathLike[str]) -> Iterator[Any]:
    """Yields the path of a file with the same weights, laid out as `model` would save them."""
    if not (str(path).endswith(".weights.h5") and h5py.is_hdf5(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "rearranged.weights.h5")
        with h5py.File(path) as old:
            kinds = [entry.kind()[0] for entry in _file_entries(old)]
            is_rearranged = kinds != _layer_kinds(model) and _rearrange(old, model, draft)
        yield draft if is_rearranged else path


def _layer_kinds(model: keras.Model) -> list[str]:
    layers = [layer for layer in model.layers if layer.weights]
    layers.sort(key=lambda layer: type(layer).__name__)
    return [re.sub(r"_\d+", "", layer.name) for layer in layers]


def _file_entries(file: h5py.File) -> list[_Entry]:
    def position(key: str) -> tuple[str, int]:
        cls, number = re.findall(r"(.*?)(?:_(\d+))?$", key)[0]
        return cls, int(number or 0)

    def has_arrays(group: h5py.Group | None) -> bool:
        return bool(group and group.visititems(lambda _, x: isinstance(x, h5py.Dataset) or None))

    layers = file.get("layers", {})
    return [
        _Entry(key, group["vars"].attrs.get("name", ""), has_arrays(group.get("layer")))
        for key in sorted(layers, key=position)
        if has_arrays(group := layers[key]) and "vars" in group
    ]


def _rearrange(old: h5py.File, model: keras.Model, draft: Path) -> bool:
    model.save_weights(draft)
    with h5py.File(draft, "r+") as new:
        entries = _file_entries(old), _file_entries(new)
        if _fits_by_position(*entries) or not (twins := _match(*entries)):
            return False
        for entry, twin in twins.items():
            target, source = new["layers"][entry.place], old["layers"][twin.place]
            for part in source:
                target.pop(part, None)
                old.copy(source[part], target, part)
        for part in old.keys() - {"layers"}:
            new.pop(part, None)
            old.copy(part, new)
    return True


def match_checkpoint(model: keras.Model, graphs: list[list[SavedObject]]) -> dict[str, Any] | None:
    """The layer to restore from each saved operation, or None to go by position.

    `graphs` has the operations of each Functional model in the checkpoint.
    """

    def of_quantizers(paths: list[str]) -> list[str]:
        return [path for path in paths if re.search(r"/(enabled|live|bounds|range_step)$", path)]

    def entry(place: str, paths: list[str]) -> _Entry:
        own = of_quantizers(paths)  # Their paths start with the name of their wrapper.
        return _Entry(place, min(own or paths).partition("/")[0], len(own) < len(paths))

    present = [
        entry(str(n), [weight.path for weight in operation.weights])
        for n, operation in enumerate(model.operations)
        if getattr(operation, "weights", None)
    ]
    candidates = [
        [entry(key, paths) for key, paths in graph if paths]
        for graph in graphs
        if any(of_quantizers(paths) for _, paths in graph)
    ]
    if any(_fits_by_position(saved, present) for saved in candidates):
        return None
    twins = next(filter(None, (_match(saved, present) for saved in candidates)), {})
    return {twin.place: model.operations[int(e.place)] for e, twin in twins.items()} or None
