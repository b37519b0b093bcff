"""The order in which the C kernels run, and how long each piece of each buffer has to be kept.

A tensor is divided into pieces, and a strip is the part of a call that computes one piece. Layers
that run in strips take turns, and each computes a piece just when the next layer needs it. So only
a few pieces of their tensors exist at once. A single layer in strips works in place: its results
reuse the memory of the inputs that it has finished reading.
"""

import collections
import functools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from keras_qdq._export.c.calls import Access, Buffer, KernelCall, Repeat, Statement, calls_in

_MOST_PIECES = 96
"""The most pieces per buffer. Each piece costs an address in flash, and a call."""


class Strips(NamedTuple):
    """Calls that take turns. In each round, each call runs at most one strip."""

    calls: list[KernelCall]
    progress: np.ndarray
    """[rounds + 1, calls]: how many strips each call has run before each round."""


Stage = Statement | Strips


class Lifetime(NamedTuple):
    """For each piece of a buffer, the first and the last moment at which it holds values."""

    first: np.ndarray
    last: np.ndarray


class Timeline(NamedTuple):
    moments: list[KernelCall]
    """The call that runs at each moment."""
    lifetimes: dict[Buffer, Lifetime]
    scratch: dict[KernelCall, Buffer]


def calls_of(stage: Stage) -> list[KernelCall]:
    return stage.calls if isinstance(stage, Strips) else calls_in([stage])


def _lifetime(count: int, uses: list[tuple[int, slice]], loops: list[tuple[int, int]]) -> Lifetime:
    """Returns the lifetime of each of a buffer's `count` pieces.

    Each use is a moment and the pieces touched then. Each loop is its first and its last moment.
    """
    first, last = np.full(count, np.iinfo(int).max), np.full(count, -1)
    for moment, touched in uses:
        first[touched] = np.minimum(first[touched], moment)
        last[touched] = np.maximum(last[touched], moment)
    for start, end in loops:  # A piece that enters or leaves a loop is kept for all iterations.
        is_kept = (first <= end) & (last >= start) & ((first < start) | (last > end))
        first[is_kept] = np.minimum(first[is_kept], start)
        last[is_kept] = np.maximum(last[is_kept], end)
    return Lifetime(first, last)


class Pieces:
    """Divides the buffers of a model into pieces, and schedules calls on those pieces."""

    def __init__(self, statements: list[Statement], least_bytes: int) -> None:
        self._least_bytes = least_bytes
        # 8 values always fill whole bytes.
        self._grains: dict[Buffer, int] = collections.defaultdict(lambda: 8)
        for access in (access for call in calls_in(statements) for access in call.accesses):
            self._grains[access.buffer] = math.lcm(self._grains[access.buffer], access.grain)
        self.needed = functools.cache(self._needed)

    def size(self, buffer: Buffer) -> int:
        """Returns how many values each piece has, except perhaps for the last."""
        least = max(buffer.size / _MOST_PIECES, self._least_bytes * 8 / buffer.bits)
        return math.ceil(least / self._grains[buffer]) * self._grains[buffer]

    def strip_size(self, call: KernelCall) -> int:
        assert call.pace is not None
        return self.size(call.pace)

    def count(self, buffer: Buffer) -> int:
        return math.ceil(buffer.size / self.size(buffer))

    def bytes(self, buffer: Buffer) -> np.ndarray:
        """Returns the size of each piece in bytes."""
        ends = np.minimum(np.arange(self.count(buffer) + 1) * self.size(buffer), buffer.size)
        return -(-np.diff(ends) * buffer.bits // 8)

    def _needed(self, call: KernelCall, access: Access) -> list[slice]:
        """Returns the pieces that an access touches, in each strip of the call."""
        step, size = self.strip_size(call), self.size(access.buffer)
        reach = access.reach or (lambda *_: (0, access.buffer.size))
        ranges = (reach(n, min(n + step, call.size)) for n in range(0, call.size, step))
        return [slice(first // size, math.ceil(end / size)) for first, end in ranges]

    def strips(self, calls: list[KernelCall]) -> Strips:
        """Schedules the calls so that each piece is computed as late as possible."""
        writers: dict[Buffer, int] = {}
        sources = []
        for number, call in enumerate(calls):
            written = (access for access in call.operands if access.buffer in writers)
            sources.append([(writers[x.buffer], self.needed(call, x)) for x in written])
            writers[call.result.buffer] = number
        done, order = [0] * len(calls), list[int]()
        counts = [math.ceil(call.size / self.strip_size(call)) for call in calls]

        def advance(number: int, count: int) -> None:
            for strip in range(done[number], count):
                for source, needed in sources[number]:
                    # A running total is ready only after the last strip.
                    is_total = calls[source].accumulates
                    advance(source, counts[source] if is_total else needed[strip].stop)
                order.append(number)
                done[number] += 1

        for number in reversed(range(len(calls))):
            advance(number, counts[number])
        rounds = np.cumsum(np.diff(order, prepend=len(calls)) <= 0)
        turns = np.zeros((rounds[-1] + 1, len(calls)), int)
        turns[rounds, order] = 1
        return Strips(calls, turns.cumsum(axis=0))

    def timeline(
        self,
        stages: Sequence[Stage],
        before: Collection[Buffer] = (),
        after: Collection[Buffer] = (),
    ) -> Timeline:
        """Returns the order of the calls, and the lifetimes of the buffers in the arena.

        The buffers in `before` hold values from the start, and those in `after` are kept to the
        end.
        """
        moments, loops, scratch = list[KernelCall](), list[tuple[int, int]](), {}
        uses: dict[Buffer, list[tuple[int, slice]]] = collections.defaultdict(list)

        def run(call: KernelCall, piece: int | None = None) -> None:
            for access in (access for access in call.accesses if access.buffer.is_in_arena):
                touched = slice(None) if piece is None else self.needed(call, access)[piece]
                uses[access.buffer].append((len(moments), touched))
            moments.append(call)

        def add(stage: Stage) -> None:
            start = len(moments)
            if isinstance(stage, Repeat):
                for statement in stage.body:
                    add(statement)
                loops.append((start, len(moments) - 1))
                return
            if isinstance(stage, Strips):
                for round, number in np.argwhere(np.diff(stage.progress, axis=0)):
                    run(stage.calls[number], stage.progress[round, number])
            else:
                run(stage)
            if size := max(call.scratch_bytes for call in calls_of(stage)):
                scratch.update(dict.fromkeys(calls_of(stage), buffer := Buffer(size, 8)))
                uses[buffer] += [(start, slice(None)), (len(moments) - 1, slice(None))]

        for stage in stages:
            add(stage)
        lifetimes = {}
        for buffer in dict.fromkeys([*uses, *before, *after]):
            # Moment -1 is before the first call, and moment `len(moments)` is after the last call.
            uses[buffer] += [(-1, slice(None))] * (buffer.is_state or buffer in before)
            uses[buffer] += [(len(moments), slice(None))] * (buffer.is_state or buffer in after)
            lifetimes[buffer] = _lifetime(self.count(buffer), uses[buffer], loops)
        return Timeline(moments, lifetimes, scratch)

    def bytes_in_use(self, timeline: Timeline) -> np.ndarray:
        """Returns, for each moment, how many bytes of the arena hold values that are needed."""
        changes = np.zeros(len(timeline.moments) + 3, int)
        for buffer, (first, last) in timeline.lifetimes.items():
            np.add.at(changes, first + 1, sizes := self.bytes(buffer))
            np.add.at(changes, last + 2, -sizes)
        return changes.cumsum()[1:-2]
