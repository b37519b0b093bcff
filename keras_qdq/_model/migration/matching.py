"""Which stored value belongs in which variable of today's model."""

import collections
import dataclasses
import difflib
import re
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_qdq._model.migration.inventory import Item, LayerEntry
from keras_qdq.layers._planning import NO_KERNELS
from keras_qdq.layers._quantized import Quantized

Address = tuple[list[str], int]
"""Where a weight is in the source: the names of the layers around it, and its index in the last."""


@dataclasses.dataclass
class Matching:
    counterparts: dict[LayerEntry, LayerEntry]
    """The stored counterpart of each present layer that the old graph had too."""
    floats: dict[Item, keras.Variable]
    """The variable for each stored float weight."""
    source_index: dict[int, int]
    """Each variable's position among the source model's weights, keyed by the variable's id."""

    def leftover(self, stored: list[LayerEntry], name: str) -> LayerEntry | None:
        """Returns the stored layer of this name that has no counterpart, if there is just one."""
        alike = [
            m
            for m in stored
            if _kind(m.name) == _kind(name) and m not in self.counterparts.values()
        ]
        return alike[0] if len(alike) == 1 else None

    def kernels_of(self, member: LayerEntry) -> list[keras.Variable]:
        """Returns the variables for a stored layer's kernels, in its weight quantizers' order."""
        found = [self.floats[item] for item in member.floats if item in self.floats]
        kernels = [v for v in found if len(v.shape) > 1 and v.name not in NO_KERNELS]
        return sorted(kernels, key=lambda variable: self.source_index.get(id(variable), 0))


def fits_by_position(stored: list[LayerEntry], present: list[LayerEntry]) -> bool:
    """Whether the stored layers load into the present layers by position.

    The layers may have other names, but not the same names in another order.
    """
    old, new = (sorted(side, key=lambda member: member.place) for side in (stored, present))
    kinds = [[_kind(member.name) for member in side] for side in (old, new)]
    is_reordered = kinds[0] != kinds[1] and sorted(kinds[0]) == sorted(kinds[1])
    return not is_reordered and [m.layout() for m in old] == [m.layout() for m in new]


def match(
    stored: list[LayerEntry],
    present: list[LayerEntry],
    addresses: list[Address],
    loose: Iterable[Item] = (),
) -> Matching | None:
    """Matches the stored weights to variables, or returns None if they are from another model.

    `loose` holds the stored variables that belong to no stored layer.
    """
    counterparts, floats = _counterparts(stored, present), dict[Item, keras.Variable]()
    for new, old in counterparts.items():
        floats |= _paired(old.floats, new.floats)

    # What is left was in layers that stayed whole, and so is laid out as it is in the source.
    source_index = dict(_source_indices(present))
    filled = set(map(id, floats.values()))
    wanted = {
        id(item.handle): _in_source(item, addresses, source_index)
        for member in present
        for item in member.floats
        if id(item.handle) not in filled and not (item.is_unused or _is_constant(member))
    }
    left = [i for m in stored if not _is_constant(m) for i in m.floats if i not in floats]
    floats |= (found := _paired([*left, *loose], list(wanted.values())))
    unused = [item for item in left if item not in found]
    if len(found) < len(wanted) or not all(_repeats(item, floats) for item in unused):
        return None
    return Matching(counterparts, floats, source_index)


def _kind(name: str) -> str:
    """Returns a name without Keras's automatic counters, which differ from run to run."""
    return re.sub(r"_\d+", "", name)


def _counters(name: str) -> list[int]:
    """Returns a name's counters. Among layers of one kind, their order is the same in every run."""
    return [int(n or 0) for n in re.findall(r"[^\d_]+(?:_(\d+))?", name)]


def _is_constant(member: LayerEntry) -> bool:
    """Whether the layer holds a constant that comes from another layer's code."""
    return _kind(member.name).endswith("_constant")


def _counterparts(
    stored: list[LayerEntry], present: list[LayerEntry]
) -> dict[LayerEntry, LayerEntry]:
    def kind(member: LayerEntry) -> tuple[Any, ...]:
        return _kind(member.name), bool(member.floats), "bounds" in member.states.get("", ())

    in_order = [sorted(side, key=lambda member: member.place) for side in (present, stored)]
    if fits_by_position(stored, present):
        return dict(zip(*in_order, strict=True))
    by_kind: dict[Any, tuple[list[LayerEntry], ...]] = collections.defaultdict(lambda: ([], []))
    for side, members in enumerate((present, stored)):
        for member in sorted(members, key=lambda member: _counters(member.name)):
            by_kind[kind(member)][side].append(member)
    counterparts: dict[LayerEntry, LayerEntry] = {}
    for new, old in by_kind.values():
        counterparts.update(zip(new, old, strict=True) if len(new) == len(old) else ())

    # Where only some layers of a kind are left, their neighbours tell which.
    taken, (new, old) = set(counterparts.values()), in_order
    before = [member if member in taken else kind(member) for member in old]
    after = [counterparts.get(member) or kind(member) for member in new]
    for i, j, size in difflib.SequenceMatcher(None, before, after, False).get_matching_blocks():
        counterparts.update(zip(new[j : j + size], old[i : i + size], strict=True))
    return counterparts


def _paired(stored: list[Item], present: list[Item]) -> dict[Item, keras.Variable]:
    """Pairs stored and present items of equal shape: best matching names first, then in order."""

    def likeness(old: Item, new: Item) -> tuple[bool, int]:
        ours, theirs = (list(map(_kind, reversed(item.owners))) for item in (old, new))
        is_same = [a == b for a, b in zip(ours, theirs, strict=False)]
        return not old.labels.isdisjoint(new.labels), [*is_same, False].index(False)

    by_shape: dict[Any, tuple[list[Item], ...]] = collections.defaultdict(lambda: ([], []))
    for side, items in enumerate((stored, present)):
        for item in sorted(items, key=lambda item: _counters("_".join(item.owners))):
            by_shape[item.shape][side].append(item)
    pairs: dict[Item, keras.Variable] = {}
    for olds, news in by_shape.values():
        taken = set[Item]()
        options = [(old, new) for old in olds for new in news]
        for old, new in sorted(options, key=lambda pair: likeness(*pair), reverse=True):
            if old not in pairs and new not in taken:
                pairs[old] = new.handle
                taken.add(new)
    return pairs


def _source_indices(present: list[LayerEntry]) -> Iterator[tuple[int, int]]:
    for wrapper in (member.layer for member in present if isinstance(member.layer, Quantized)):
        pairs = zip(wrapper.float_weights(), wrapper.placement.source_weights, strict=False)
        yield from ((id(weight), index) for weight, index in pairs if index is not None)


def _in_source(item: Item, addresses: list[Address], source_index: dict[int, int]) -> Item:
    if (index := source_index.get(id(item.handle))) is None or not addresses:
        return item
    names, position = addresses[index]
    labels = frozenset[int | str]({position, names[-1]})
    return dataclasses.replace(item, owners=tuple(names[:-1]), labels=labels)


def _repeats(item: Item, floats: dict[Item, keras.Variable]) -> bool:
    """Whether `item` is a second copy of a shared weight."""
    return any(np.array_equal(item.read(), o.read()) for o in floats if o.shape == item.shape)
