"""The static memory plan: which layers run in strips, and where each buffer lies in the arena.

`timeline.py` explains pieces and strips.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from keras_qdq._export.c.calls import Buffer, KernelCall, Statement, calls_in
from keras_qdq._export.c.timeline import Pieces, Stage, Strips, Timeline

_MOST_CALLS_IN_STRIPS = 12
_WORTHWHILE_BYTES = 256
"""Strips cost tables in flash, so they have to save at least this much RAM."""
_PIECE_BYTES = (128, 256, 512, 1024)
"""The minimum piece sizes to try. Small pieces are freed sooner, and equal pieces leave no gaps."""
_NEARLY_AS_SMALL = 1.02
_ALIGNMENT = 16
"""The alignment of the arena and of scratch memory. A tensor starts at a multiple of 4."""
_OVERREAD_BYTES = 3
"""How many bytes past the end of a packed tensor a C kernel may read."""


@dataclasses.dataclass(frozen=True)
class MemoryPlan:
    stages: list[Stage]
    pieces: Pieces
    timeline: Timeline
    offsets: dict[Buffer, np.ndarray]
    """The offset of each buffer in the arena, or of each of its pieces if they are scattered."""
    arena_bytes: int


def plan_memory(statements: list[Statement], states: list[Buffer]) -> MemoryPlan:
    best = _place(list(statements), states, Pieces(statements, _PIECE_BYTES[0]))
    plain_bytes = best.arena_bytes
    for least_bytes in _PIECE_BYTES:
        pieces = Pieces(statements, least_bytes)
        stages = _with_strips(statements, pieces)
        if not any(isinstance(stage, Strips) for stage in stages):
            break
        plan = _place(stages, states, pieces)
        if plan.arena_bytes < min(best.arena_bytes, plain_bytes - _WORTHWHILE_BYTES):
            best = plan
        if best.arena_bytes <= pieces.bytes_in_use(plan.timeline).max() * _NEARLY_AS_SMALL:
            break
    return best


def _with_strips(statements: list[Statement], pieces: Pieces) -> list[Stage]:
    """Groups the statements into stages, of which some run in strips.

    A first search finds the lowest peak of memory that any grouping has. A second search finds the
    grouping with the fewest strips whose peak is nearly as low.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    for number, statement in enumerate(statements):
        for access in (access for call in calls_in([statement]) for access in call.accesses):
            if access.buffer.is_in_arena:
                spans[access.buffer] = spans.get(access.buffer, (number,))[0], number
    spans |= {buffer: (-1, len(statements)) for buffer in spans if buffer.is_state}

    def peak_of(stage: Stage, start: int, end: int) -> int:
        before = [buffer for buffer, (first, last) in spans.items() if first < start <= last]
        after = [buffer for buffer, (first, last) in spans.items() if first < end <= last]
        return int(pieces.bytes_in_use(pieces.timeline([stage], before, after)).max(initial=0))

    whole = [peak_of(statement, n, n + 1) for n, statement in enumerate(statements)]

    @functools.cache
    def in_strips(start: int, end: int) -> tuple[Strips, int]:
        strips = pieces.strips(calls_in(statements[start:end]))
        return strips, peak_of(strips, start, end)

    def starts_before(end: int) -> list[int]:
        starts = range(max(end - _MOST_CALLS_IN_STRIPS, 0), end)
        return [start for start in starts if _can_take_turns(statements[start:end])]

    rigid = (
        peak for peak, own in zip(whole, statements, strict=True) if not _can_take_turns([own])
    )
    least = [max(rigid, default=0)]  # `least[n]` is the lowest peak for the first `n` statements.
    for end in range(1, len(statements) + 1):
        best = max(least[-1], whole[end - 1])
        for start in reversed(starts_before(end)):
            if least[start] < best:
                best = min(best, max(least[start], in_strips(start, end)[1]))
        least.append(best)

    limit = least[-1] * _NEARLY_AS_SMALL
    cheapest: list[tuple[float, list[Stage]]] = [(0, [])]
    for end in range(1, len(statements) + 1):
        cost, stages = cheapest[-1]
        options = [(cost if whole[end - 1] <= limit else math.inf, [*stages, statements[end - 1]])]
        for start in starts_before(end):
            cost, stages = cheapest[start]
            if cost < options[0][0] and (found := in_strips(start, end))[1] <= limit:
                options.append((cost + found[0].progress.size, [*stages, found[0]]))
        cheapest.append(min(options, key=lambda option: option[0]))
    return cheapest[-1][1]


def _can_take_turns(statements: list[Statement]) -> bool:
    """Returns whether these statements can run interleaved, strip by strip.

    No call may overwrite a buffer that an earlier call has yet to read, as a state update would.
    """
    read: set[Buffer] = set()
    for call in statements:
        if not (isinstance(call, KernelCall) and call.pace):
            return False
        if call.result.buffer in read:
            return False
        read |= {access.buffer for access in call.operands} - {call.result.buffer}
    return True


class _Block(NamedTuple):
    """Pieces that must be contiguous. Each piece has its own lifetime, so blocks may interlock."""

    buffer: Buffer
    alignment: int
    rows: np.ndarray
    """For each piece: its start in the block, its end, and its first and its last moment."""


def _place(stages: list[Stage], states: list[Buffer], pieces: Pieces) -> MemoryPlan:
    timeline = pieces.timeline(stages, after=states)
    in_strips = [call for stage in stages if isinstance(stage, Strips) for call in stage.calls]
    scattered = {access.buffer for call in in_strips for access in call.accesses} - set(states)
    scattered -= {x.buffer for call in timeline.moments for x in call.accesses if not x.reach}
    blocks = []
    for buffer, lifetime in timeline.lifetimes.items():
        sizes = pieces.bytes(buffer)
        alignment = _ALIGNMENT if buffer in timeline.scratch.values() else 4
        if buffer in scattered:
            rows = np.stack([0 * sizes, sizes, *lifetime], axis=1)
            blocks += [_Block(buffer, alignment, row[None]) for row in rows]
        else:
            rows = np.stack([sizes.cumsum() - sizes, sizes.cumsum(), *lifetime], axis=1)
            blocks.append(_Block(buffer, alignment, rows))
    starts, size = min((_first_fit(blocks, order) for order in _ORDERS), key=lambda fit: fit[1])
    offsets: dict[Buffer, list[int]] = {}
    for block, start in zip(blocks, starts, strict=True):
        offsets.setdefault(block.buffer, []).append(start)
    size += _OVERREAD_BYTES * any(buffer.bits < 8 for buffer in offsets)
    arena_bytes = max(math.ceil(size / _ALIGNMENT), 1) * _ALIGNMENT
    placed = {buffer: np.array(own) for buffer, own in offsets.items()}
    return MemoryPlan(stages, pieces, timeline, placed, arena_bytes)


_ORDERS = (
    lambda size, first, last: (-size, first),
    lambda size, first, last: (-size, -last),
    lambda size, first, last: (first, -size),
    lambda size, first, last: (-last, -size),
    lambda size, first, last: (-size * (last - first + 1), first),
)
"""Sort keys for placing the blocks. No order is best for all models, so all are tried."""


def _first_fit(blocks: list[_Block], order: Callable[..., Any]) -> tuple[list[int], int]:
    """Puts each block at the lowest address that is free for its lifetime.

    Returns the start of each block, and the total size.
    """
    keys = [order(rows[-1, 1], rows[:, 2].min(), rows[:, 3].max()) for *_, rows in blocks]
    starts, placed = [0] * len(blocks), np.zeros((0, 4), int)
    for number in sorted(range(len(blocks)), key=keys.__getitem__):
        _, alignment, rows = blocks[number]
        meets = (rows[:, None, 2] <= placed[:, 3]) & (placed[:, 2] <= rows[:, None, 3])
        mine, others = meets.nonzero()
        ours, theirs = rows[mine], placed[others]
        # The block may not start between a `low` and its `high`.
        lows, highs = theirs[:, 0] - ours[:, 1], theirs[:, 1] - ours[:, 0]
        by_low = lows.argsort()
        candidates = np.maximum.accumulate([0, *-(-highs[by_low] // alignment) * alignment])
        starts[number] = int(candidates[np.argmax(candidates <= [*lows[by_low], math.inf])])
        placed = np.vstack([placed, rows + np.array([starts[number], starts[number], 0, 0])])
    return starts, int(placed[:, 1].max(initial=0))
