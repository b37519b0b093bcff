"""What a model costs on its target: time, flash and RAM."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._export.backend import Draft, backend_for
from keras_qdq._export.instructions import estimate_instructions
from keras_qdq._export.pipeline import captured
from keras_qdq._export.speed import first_sample, median_times
from keras_qdq._search.trials import drafted
from keras_qdq._targets.target import Target

_ERROR_OF_CODE_SIZE = 1024
"""The allowance in bytes for underestimating the code size of plain C."""


class Price(NamedTuple):
    latency: float | None
    """The latency in the pricer's `latency_unit`, or None if the runtime can't run here."""
    flash_bytes: int
    ram_bytes: int | None = None
    ram_by_layer: dict[str, int] | None = None
    """For plain C: the RAM that is in use while each layer runs."""


class Pricer:
    def __init__(self, target: Target, batch: Any) -> None:
        self._target, self._batch = target, batch
        self._yardstick: tuple[Callable[[], object], float] | None = None
        self.latency_unit = "cycles" if target.npu else "instructions"
        if not target.has_firmware:
            self.latency_unit = "ms"

    def price(self, model: keras.Model) -> Price:
        """Returns the model's costs. It must have ranges, though their values do not matter."""
        with drafted(model, self._target) as draft:
            if self._target.format == "c":
                return _in_plain_c(draft)
            if self._target.has_firmware:
                return _in_micro(draft)
            return Price(self._milliseconds(draft) if self._target.cpu else None, draft.size_bytes)

    def _milliseconds(self, draft: Draft) -> float:
        """Times the file in turns with the first file, so that slowdowns of the machine cancel."""
        inputs = first_sample(draft.program, self._batch)
        (run := backend_for(self._target).one_inference(draft, inputs))()
        if self._yardstick is None:
            self._yardstick = run, median_times([run])[0]
            return self._yardstick[1]
        yardstick, milliseconds = self._yardstick
        ours, theirs = median_times([run, yardstick])
        return milliseconds * ours / theirs


def _instructions(draft: Draft) -> float:
    return estimate_instructions(captured(draft.program, draft.options)[0], draft.program.target)


def _in_plain_c(draft: Draft) -> Price:
    facts = backend_for(draft.program.target).describe(draft)
    ports = sum(
        math.prod(port.shape) * np.dtype(port.dtype).itemsize
        for port in draft.content.network.arguments.values()
    )
    by_layer = {layer.name: layer.arena_bytes + ports for layer in facts["layers"]}
    flash = draft.size_bytes + _ERROR_OF_CODE_SIZE
    return Price(_instructions(draft), flash, facts["arena_bytes"] + ports, by_layer)


def _in_micro(draft: Draft) -> Price:
    from keras_qdq._export.micro.footprint import footprint

    flash, ram, cycles = footprint(draft)
    return Price(cycles or _instructions(draft), flash, ram)
