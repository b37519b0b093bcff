"""What an export returns, and what it raises."""

import collections
import dataclasses
import importlib.util
from pathlib import Path

import numpy as np


class ExportError(ValueError):
    """The file would not compute what was trained. No file has been written or changed."""


class ConversionError(ExportError):
    """A converter or a runtime has failed. Before a model is trained, only `cause` applies."""

    def __init__(
        self, cause: str, cure: str = "Replace the layer, or export with format='saved_model'."
    ) -> None:
        super().__init__(f"{cause} {cure}")
        self.cause = cause


class MissingPackage(ExportError):
    """An optional package that this export needs is not installed."""


def require_packages(subject: str, *names: str) -> None:
    """`names` are those that pip knows."""
    modules = {name: name.removesuffix("-api").replace("-", "_") for name in names}
    if missing := " ".join(name for name in names if not importlib.util.find_spec(modules[name])):
        raise MissingPackage(f"{subject} needs more packages. Run: pip install {missing}")


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of a file. With a scale, `real = (integer - zero_point) * scale`."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float | None = None
    zero_point: int | None = None
    num_bits: int | None = None
    """Set if the integers have fewer bits than `dtype` has."""

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest integer."""
        if self.num_bits:
            return -(2 ** (self.num_bits - 1)), 2 ** (self.num_bits - 1) - 1
        return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max

    def encode(self, x: np.ndarray) -> np.ndarray:
        """The port's integers for real values, rounded as `predict` does."""
        if not self.scale:
            return x
        rounded = np.rint(np.asarray(x, np.float32) / np.float32(self.scale)) + self.zero_point
        return np.clip(rounded, *self.limits).astype(self.dtype)

    def decode(self, y: np.ndarray) -> np.ndarray:
        if not self.scale:
            return y
        return (y.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def __str__(self) -> str:
        grid = f", scale {self.scale:.6g}, zero point {self.zero_point}" if self.scale else ""
        bits = f", {self.num_bits} bits" if self.num_bits else ""
        return f"{self.name!r}, {self.dtype}{list(self.shape)}{bits}{grid}"


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """What a streaming file remembers. After each step, copy the output to the input."""

    input: str
    output: str
    initial: np.ndarray
    """The value for the first step, in the input's shape and dtype."""

    def __str__(self) -> str:
        values = np.unique(self.initial)
        start = f"all {values[0]}" if len(values) == 1 else "its `initial` values"
        return f"{self.output!r} to {self.input!r}, starting from {start}"


@dataclasses.dataclass(frozen=True)
class NpuReport:
    """What Vela makes of a file. The figures are its estimates."""

    accelerator: str
    cpu_ops: list[str]
    """One `"layer: OP"` for each operation that the NPU leaves to the CPU."""
    sram_bytes: int
    flash_bytes: int
    cycles: int
    cache_bytes: int = 0
    """The fast memory that the driver of an Ethos-U65 or U85 must get, beside the arena."""

    def __str__(self) -> str:
        memory = f"{self.sram_bytes:,} bytes of SRAM{' as a cache' * bool(self.cache_bytes)}"
        memory += f" and {self.flash_bytes:,} of flash"
        return f"{self.accelerator}, {self.cycles:,} cycles, {memory}"


@dataclasses.dataclass(frozen=True)
class Packing:
    """What two 4-bit weights in a byte change on a microcontroller, against one in a byte."""

    saved_flash_bytes: int
    added_ram_bytes: dict[str, int]
    """It has the keys of `ExportReport.board_arena_bytes`."""

    def __str__(self) -> str:
        if not self.saved_flash_bytes:
            return "stored in a byte each, since packing them would not save memory"
        added = _by_kernels(self.added_ram_bytes, "+,")
        return f"save {self.saved_flash_bytes:,} bytes of flash; the arena changes by {added}"


@dataclasses.dataclass(frozen=True)
class LayerMemory:
    """What one layer takes in plain C."""

    name: str
    flash_bytes: int
    """Its weights, tables and settings. An array that layers share counts for the first."""
    arena_bytes: int
    """The most of the arena that is in use while it runs."""


@dataclasses.dataclass(frozen=True)
class Speed:
    """Of one inference on one thread of the CPU that has exported the file."""

    latency_ms: float
    float_latency_ms: float | None
    """Of the same network in float. None if it is too large, or if it runs only in integers."""
    slow_ops: list[str]
    """One `"layer: OP"` for each operation that misses the runtime's fast kernels."""

    def __str__(self) -> str:
        text = f"{self.latency_ms:.3g} ms on one thread"
        if not self.float_latency_ms:
            return f"{text}; float was not timed"
        ratio = self.latency_ms / self.float_latency_ms
        return f"{text}, {ratio:.2f} times float's {self.float_latency_ms:.3g} ms"


@dataclasses.dataclass(frozen=True)
class Generation:
    """Of a file that generates text. The fields from `token_ids` on need `verify`."""

    context_length: int
    cache_bytes: int
    """The keys and values of one sequence of that length."""
    stop_token_ids: list[int]
    chat_template: str | None
    """Where the chat template comes from, or None if there is none."""
    token_ids: list[list[int]] = dataclasses.field(default_factory=list)
    """For each prompt, the tokens that the runtime has chosen greedily, also past a stop token."""
    texts: list[str] = dataclasses.field(default_factory=list)
    """The same as text, up to the first stop token."""
    log_probability_error: float | None = None
    """The RMS difference of those tokens' log-probabilities, between runtime and model."""
    log_probability_limit: float | None = None
    """The most that dynamic rounding explains. `export` refuses a larger error."""
    prefill_tokens_per_second: float | None = None
    decode_tokens_per_second: float | None = None
    """Both speeds are of one thread of the CPU that has exported the file."""

    def rows(self, top1_agreement: float | None) -> list[tuple[str, str]]:
        rows = [
            ("context", f"{self.context_length:,} tokens, in {self.cache_bytes:,} bytes of cache"),
            ("stop tokens", ", ".join(map(str, self.stop_token_ids))),
            ("chat template", self.chat_template or ""),
        ]
        if top1_agreement is None:
            return [*rows, ("against model", "not verified; pass prompts as `verify`")]
        comparison = (
            f"{top1_agreement:.1%} of {sum(map(len, self.token_ids))} tokens are its choice too; "
            f"log-probabilities are {self.log_probability_error:.2g} apart, and rounding allows "
            f"{self.log_probability_limit:.2g}"
        )
        speed = (
            f"{self.prefill_tokens_per_second:,.0f} tokens a second for prefill, and "
            f"{self.decode_tokens_per_second:,.0f} for decode, on one thread"
        )
        texts = [("first text", repr(text)) for text in self.texts[:1]]
        return [*rows, *texts, ("against model", comparison), ("speed", speed)]


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """What was written, how the file compares with `predict`, and how it compares with float.

    A step is the distance between two integers of an output. For a float output it is 1/255 of
    the output's range.
    """

    path: Path
    size_bytes: int
    float_ops: list[str] = dataclasses.field(default_factory=list)
    """One `"layer: OP"` for each operation that computes in float."""
    samples: int | None = None
    top1_agreement: float | None = None
    """The share, 0 to 1, of answers that equal those of `predict`; None if there are no classes."""
    max_error_steps: float | None = None
    mismatch_fraction: float | None = None
    """The share of output values that are not the same integer."""
    first_mismatch: str | None = None
    """The first layer that is further off than rounding explains, if there is one."""

    inputs: list[Port] = dataclasses.field(default_factory=list)
    outputs: list[Port] = dataclasses.field(default_factory=list)
    ops: dict[str, int] = dataclasses.field(default_factory=dict)
    """How often the file has each kind of op."""
    arena_bytes: int | None = None
    """For a microcontroller: an arena that the model can run in, on any machine."""
    npu: NpuReport | None = None
    runtime: str | None = None
    """The one that has loaded the file, and that `verify` has run."""
    states: list[State] = dataclasses.field(default_factory=list)
    """Of a streaming file. They are its last inputs and its last outputs, in this order."""
    speed: Speed | None = None
    """With `verify`, in LiteRT and ONNX Runtime."""
    identical_fraction: float | None = None
    """The share of output values that have the same bits as those of `predict`."""
    assumed_target: str | None = None
    """The target that the suffix has named, if the model has none. `predict` means that one's."""
    why_not_exact: str | None = None
    """Set if the file need not equal `predict` bit for bit, as where activations are float."""
    float_error: float | None = None
    """The relative RMS error of the worst output, against the model with float weights."""
    float_agreement: float | None = None
    """The share of answers that equal those of that float model."""
    accuracy: float | None = None
    """The share of right answers from the file, if `verify` has classes for labels."""
    float_accuracy: float | None = None
    board_arena_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The arena on a 32-bit board, for `"reference"`, `"cmsis-nn"` and `"cmsis-nn-helium"`."""
    packing: Packing | None = None
    """For a microcontroller, if the model has 4-bit weights."""
    golden_path: Path | None = None
    """The file of golden inputs and outputs, if one was asked for beside a model's file."""
    target: str | None = None
    """The target that the file was written for."""
    verified_target: str | None = None
    """The target whose arithmetic `verify` has used, which is that of the CPU that has exported."""
    cpu: str | None = None
    """The kind of that CPU, `"x86-64"` or `"ARM64"`, if the runtime's arithmetic depends on it."""
    flash_bytes: int | None = None
    """For plain C: the constants of all layers, and an estimate of the code on a Cortex-M4."""
    layers: list[LayerMemory] = dataclasses.field(default_factory=list)
    """For plain C: the memory of each layer, in the order in which they run."""
    state_bytes: int = 0
    """For plain C that streams: how much of the arena lasts from one run to the next."""
    float_conversions: list[str] = dataclasses.field(default_factory=list)
    """For plain C: the layers that convert an input or an output with floating point."""
    generation: Generation | None = None
    """For a file that generates text. `samples` then counts prompts, and an answer is a token."""

    def _flash(self) -> str:
        constants = sum(layer.flash_bytes for layer in self.layers)
        code = (self.flash_bytes or 0) - constants
        return f"{constants:,} bytes of constants, and about {code:,} of code on a Cortex-M4"

    def _layer_table(self) -> str:
        width = max(len("layer"), *(len(layer.name) for layer in self.layers))
        rows = [(own.name, f"{own.flash_bytes:,}", f"{own.arena_bytes:,}") for own in self.layers]
        rows.insert(0, ("layer", "flash", "arena"))
        return "".join(f"\n  {name:<{width}}{flash:>11}{arena:>11}" for name, flash, arena in rows)

    def _against_predict(self) -> str:
        reason = f"; it is not exact, since {self.why_not_exact}" * bool(self.why_not_exact)
        if self.identical_fraction is None:
            return f"not verified{reason}"
        if self.identical_fraction == 1:
            return f"all outputs have the same bits{reason}"
        text = f"{1 - self.identical_fraction:.3%} of outputs differ"
        text += f", by at most {self.max_error_steps:.3g} step(s)"
        if self.top1_agreement is not None:
            text += f", and {1 - self.top1_agreement:.2%} of answers"
        return text + reason

    def _against_float(self) -> str:
        if self.float_error is None:
            return "not measured; pass data as `verify`"
        text = f"the output is {self.float_error:.2%} off"
        if self.float_agreement is not None:
            text += f", and {1 - self.float_agreement:.2%} of answers differ"
        return text + ", as last measured" * (self.samples is None)

    def __str__(self) -> str:
        rows = self._generation_rows(self.generation) if self.generation else self._rows()
        lines = (f"\n  {title + ':':<17}{text or 'none'}" for title, text in rows)
        table = f"\n{self._layer_table()}" if self.layers else ""
        return f"{self.path}: {self.size_bytes:,} bytes{''.join(lines)}{table}"

    def _generation_rows(self, generation: Generation) -> list[tuple[str, str]]:
        prompts = f"{self.samples:,} prompt{'s' * (self.samples != 1)}" if self.samples else ""
        run = (
            ("verified on", f"{prompts}, in {self.runtime}")
            if prompts
            else ("loaded in", f"{self.runtime}")
        )
        return [
            run,
            *generation.rows(self.top1_agreement),
            ("against float", self._against_float()),
        ]

    def _rows(self) -> list[tuple[str, str]]:
        rows = [("input", str(port)) for port in self.inputs]
        rows += [("output", str(port)) for port in self.outputs]
        rows += [("state", str(state)) for state in self.states]
        if self.arena_bytes is not None:
            alone = ", without the NPU" * bool(self.npu and self.path.suffix.lower() == ".tflite")
            rows += [("ops", _counted(self.ops)), ("arena", f"{self.arena_bytes:,} bytes{alone}")]
        if self.flash_bytes is not None:
            rows.append(("flash", self._flash()))
        if self.board_arena_bytes and not self.npu:
            rows.append(("on a board", _by_kernels(self.board_arena_bytes, ",")))
        if self.packing is not None:
            rows.append(("4-bit weights", str(self.packing)))
        if self.state_bytes:
            text = f"{self.state_bytes:,} bytes of the arena; each run is one step after a `_reset`"
            rows.append(("state", text))
        converting = ", ".join(map(repr, self.float_conversions))
        floats = _kinds(self.float_ops) or (
            converting and f"only to convert values, in {converting}"
        )
        rows.append(("float ops", floats))
        if self.npu is not None:
            rows += [("NPU", str(self.npu)), ("left on the CPU", ", ".join(self.npu.cpu_ops))]
        if self.samples is not None:
            where = f", in {self.runtime}" if self.runtime else ""
            where += f" on {self.cpu}" if self.cpu else ""
            rows.append(("verified on", f"{self.samples:,} samples{where}"))
        rows += [("against predict", self._against_predict())]
        if self.verified_target not in (None, self.target):
            text = f"that of {self.verified_target!r}, as this CPU has; {self.target!r} was not run"
            rows.append(("arithmetic", text))
        if self.assumed_target:
            call = f"set_target(model, {self.assumed_target!r})"
            rows += [("target", f"from the suffix; `predict` follows the file only after `{call}`")]
        rows += [("against float", self._against_float())]
        if self.accuracy is not None:
            text = f"{self.accuracy:.2%}, and {self.float_accuracy:.2%} in float"
            rows.append(("accuracy", text))
        if self.speed is not None:
            rows += [("latency", str(self.speed)), ("slow ops", _kinds(self.speed.slow_ops))]
        if self.first_mismatch is not None:
            rows.append(("first mismatch", f"layer {self.first_mismatch!r}"))
        if self.golden_path is not None:
            rows.append(("golden values", str(self.golden_path)))
        return rows


def _by_kernels(sizes: dict[str, int], style: str) -> str:
    reference, plain, helium = (
        format(sizes[kernels], style) for kernels in ("reference", "cmsis-nn", "cmsis-nn-helium")
    )
    return f"{plain} bytes with CMSIS-NN, {helium} with Helium, {reference} with reference kernels"


def _kinds(ops: list[str]) -> str:
    return _counted(collections.Counter(op.rpartition(": ")[2] for op in ops))


def _counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())
