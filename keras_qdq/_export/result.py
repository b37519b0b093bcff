"""What an export returns, and what it raises."""

import collections
import dataclasses
import importlib.util
from pathlib import Path

import numpy as np

C_SUFFIXES = (".cc", ".cpp", ".c")
"""The suffixes of the files that hold a model as C or C++ source."""
FLOAT_ROUNDING = 0.05
"""The largest difference, in quantization steps, that another order of float sums explains."""


class ExportError(ValueError):
    """Raised by `export` if the file would not compute what was trained.

    No file has been written or changed. The message names the cause and how to fix it.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> try:
        ...     qdq.export(model, "model.tflite")
        ... except qdq.ExportError as error:
        ...     print("has no quantizers" in str(error))
        True
    """


class ConversionError(ExportError):
    """Raised if a converter or a runtime fails on the model.

    Args:
        cause: What failed. The checks that run before training report only this part.
        cure: Advice for a failed export, which follows `cause` in the message.
    """

    def __init__(
        self, cause: str, cure: str = "Replace the layer, or export with format='saved_model'."
    ) -> None:
        super().__init__(f"{cause} {cure}")
        self.cause = cause


class MissingPackage(ExportError):
    """Raised if an optional package that this export needs is not installed."""


def require_packages(subject: str, *names: str) -> None:
    """Raises `MissingPackage` unless all packages are installed. `names` are their pip names."""
    modules = {name: name.removesuffix("-api").replace("-", "_") for name in names}
    if missing := " ".join(name for name in names if not importlib.util.find_spec(modules[name])):
        raise MissingPackage(f"{subject} needs more packages. Run: pip install {missing}")


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of an exported file.

    If the port is quantized, `real = (integer - zero_point) * scale`.

    Examples:
        >>> port = Port("x", (None, 2), "int8", scale=0.5, zero_point=0)
        >>> port.encode(np.array([1.0, -2.0])).tolist()
        [2, -4]
    """

    name: str
    """The name of the input or output in the file."""
    shape: tuple[int | None, ...]
    """The shape, with None for each size that is not fixed."""
    dtype: str
    """The NumPy name of the dtype, such as `"int8"` or `"float32"`."""
    scale: float | None = None
    """The distance between the real values of two adjacent integers, or None if not quantized."""
    zero_point: int | None = None
    """The integer that stands for the real value 0, or None if not quantized."""
    num_bits: int | None = None
    """The bit width of the integers if it is less than that of `dtype`, and otherwise None."""

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest integer that the port can hold."""
        if self.num_bits:
            return -(2 ** (self.num_bits - 1)), 2 ** (self.num_bits - 1) - 1
        return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max

    def encode(self, x: np.ndarray) -> np.ndarray:
        """Converts real values to the port's integers, rounding as `predict` does.

        Args:
            x: Real values.

        Returns:
            The integers in the port's dtype, or `x` itself if the port has no scale.
        """
        if not self.scale:
            return x
        rounded = np.rint(np.asarray(x, np.float32) / np.float32(self.scale)) + self.zero_point
        return np.clip(rounded, *self.limits).astype(self.dtype)

    def decode(self, y: np.ndarray) -> np.ndarray:
        """Converts the port's integers to real values.

        Args:
            y: Integers, as the file takes or returns them.

        Returns:
            The real values in float32, or `y` itself if the port has no scale.
        """
        if not self.scale:
            return y
        return (y.astype(np.float32) - np.float32(self.zero_point)) * np.float32(self.scale)

    def __str__(self) -> str:
        grid = f", scale {self.scale:.6g}, zero point {self.zero_point}" if self.scale else ""
        bits = f", {self.num_bits} bits" if self.num_bits else ""
        return f"{self.name!r}, {self.dtype}{list(self.shape)}{bits}{grid}"


@dataclasses.dataclass(frozen=True, eq=False)
class State:
    """A tensor that a streaming file carries from one time step to the next.

    After each time step, copy the file's `output` to its `input`.
    """

    input: str
    """The name of the file's input that takes the state."""
    output: str
    """The name of the file's output that returns the updated state."""
    initial: np.ndarray
    """The value for the first time step, in the input's shape and dtype."""

    def __str__(self) -> str:
        values = np.unique(self.initial)
        start = f"all {values[0]}" if len(values) == 1 else "its `initial` values"
        return f"{self.output!r} to {self.input!r}, starting from {start}"


@dataclasses.dataclass(frozen=True)
class NpuReport:
    """Vela's estimates for a file that it has compiled for an Ethos-U NPU."""

    accelerator: str
    """Vela's name for the NPU, such as `"ethos-u55-128"`."""
    cpu_ops: list[str]
    """One `"layer: OP"` for each operation that the NPU leaves to the CPU."""
    sram_bytes: int
    """The SRAM that the compiled model uses."""
    flash_bytes: int
    """The flash memory that the NPU's weights take."""
    cycles: int
    """The total number of cycles for one inference."""
    cache_bytes: int = 0
    """The fast memory that the driver of an Ethos-U65 or U85 needs, in addition to the arena."""

    def __str__(self) -> str:
        memory = f"{self.sram_bytes:,} bytes of SRAM{' as a cache' * bool(self.cache_bytes)}"
        memory += f" and {self.flash_bytes:,} of flash"
        return f"{self.accelerator}, {self.cycles:,} cycles, {memory}"


@dataclasses.dataclass(frozen=True)
class Packing:
    """The effect on a microcontroller of packing two 4-bit weights in a byte, instead of one."""

    saved_flash_bytes: int
    """The flash memory that packing saves. It is 0 if the weights were left unpacked."""
    added_ram_bytes: dict[str, int]
    """The change in arena size, with the same keys as `ExportReport.board_arena_bytes`."""

    def __str__(self) -> str:
        if not self.saved_flash_bytes:
            return "stored in a byte each, since packing them would not save memory"
        added = _by_kernels(self.added_ram_bytes, "+,")
        return f"save {self.saved_flash_bytes:,} bytes of flash; the arena changes by {added}"


@dataclasses.dataclass(frozen=True)
class LayerMemory:
    """The memory that one layer takes in plain C."""

    name: str
    """The name of the layer."""
    flash_bytes: int
    """The size of its weights, tables and settings. A shared array counts for its first layer."""
    arena_bytes: int
    """The peak use of the arena while the layer runs."""


@dataclasses.dataclass(frozen=True)
class Speed:
    """The time of one inference, on one thread of the CPU that exported the file."""

    latency_ms: float
    """The median latency of the file, in milliseconds."""
    float_latency_ms: float | None
    """The latency of the float network, or None if that is too large or runs only in integers."""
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
    """Describes a file that generates text.

    `token_ids` and the fields after it are filled only if `export` got prompts as `verify`.
    """

    context_length: int
    """The maximum number of tokens in a prompt and its answer together."""
    cache_bytes: int
    """The size of the key-value cache for one sequence of `context_length` tokens."""
    stop_token_ids: list[int]
    """The ids of the tokens that end an answer."""
    chat_template: str | None
    """Where the chat template comes from, or None if there is none."""
    token_ids: list[list[int]] = dataclasses.field(default_factory=list)
    """For each prompt, the tokens that the runtime chose greedily, even past a stop token."""
    texts: list[str] = dataclasses.field(default_factory=list)
    """For each prompt, the generated text up to the first stop token."""
    log_probability_error: float | None = None
    """The RMS difference between runtime and model in the log-probabilities of `token_ids`."""
    log_probability_limit: float | None = None
    """The largest error that dynamic quantization explains. `export` refuses a larger error."""
    prefill_tokens_per_second: float | None = None
    """The speed of reading a prompt, on one thread of the CPU that exported the file."""
    decode_tokens_per_second: float | None = None
    """The speed of generating tokens, on one thread of the CPU that exported the file."""

    def rows(self, top1_agreement: float | None) -> list[tuple[str, str]]:
        """Returns the title and the text of each line that this adds to a printed report."""
        rows = [
            ("context", f"{self.context_length:,} tokens, in {self.cache_bytes:,} bytes of cache"),
            ("stop token ids", ", ".join(map(str, self.stop_token_ids))),
            ("chat template", self.chat_template or ""),
        ]
        if top1_agreement is None:
            return [*rows, ("against predict", "not verified; pass prompts as `verify`")]
        comparison = (
            f"passed; {top1_agreement:.1%} of {sum(map(len, self.token_ids))} tokens match, and "
            f"the log-probabilities differ by {self.log_probability_error:.2g} (RMS), where the "
            f"limit is {self.log_probability_limit:.2g}"
        )
        speed = (
            f"{self.prefill_tokens_per_second:,.0f} tokens a second for prefill, and "
            f"{self.decode_tokens_per_second:,.0f} for decode, on one thread"
        )
        texts = [("first text", repr(text)) for text in self.texts[:1]]
        return [*rows, *texts, ("against predict", comparison), ("speed", speed)]


@dataclasses.dataclass(frozen=True)
class ExportReport:
    """The result of `export`: what was written, and how it compares with `predict` and with float.

    Print the report for a summary. The comparisons with `predict` are None unless `export` got
    `verify` data.

    Differences are measured in quantization steps. A step is the distance between two adjacent
    integers of an output, or 1/255 of the output's range if the output is float. An answer is the
    class that an output predicts.

    Examples:
        >>> model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)])
        >>> q = qdq.quantize_model(model, target="litert")
        >>> _ = qdq.calibrate(q, np.random.default_rng(0).normal(size=(32, 4)), verbose=False)
        >>> report = qdq.export(q, "model.tflite")
        >>> report.inputs[0].dtype, report.float_ops
        ('int8', [])
    """

    path: Path
    """The file or folder that was written."""
    size_bytes: int
    """The size of the exported model. For C source, this is its size on the device."""
    float_ops: list[str] = dataclasses.field(default_factory=list)
    """One `"layer: OP"` for each operation that computes in float."""
    samples: int | None = None
    """The number of samples that `verify` ran."""
    top1_agreement: float | None = None
    """The fraction of answers that equal those of `predict`, or None if there are no classes."""
    max_error_steps: float | None = None
    """The largest difference from `predict` in any output value, in quantization steps."""
    mismatch_fraction: float | None = None
    """The fraction of output values that differ from `predict` by half a step or more."""
    first_mismatch: str | None = None
    """The first layer that differs from `predict` by more than rounding explains, if any."""

    inputs: list[Port] = dataclasses.field(default_factory=list)
    """The name, shape, dtype and quantization of each input of the file."""
    outputs: list[Port] = dataclasses.field(default_factory=list)
    """The name, shape, dtype and quantization of each output of the file."""
    ops: dict[str, int] = dataclasses.field(default_factory=dict)
    """The number of ops of each kind in the file."""
    arena_bytes: int | None = None
    """For a microcontroller: a size of arena (working memory) that is enough on any machine."""
    npu: NpuReport | None = None
    """For the target `"ethos-u"`: Vela's estimates, and the ops that stay on the CPU."""
    runtime: str | None = None
    """The runtime that loaded the file, and that ran the `verify` data."""
    states: list[State] = dataclasses.field(default_factory=list)
    """The states of a streaming file. They are its last inputs and last outputs, in this order."""
    speed: Speed | None = None
    """The file's latency. It is measured only with `verify`, in LiteRT and ONNX Runtime."""
    identical_fraction: float | None = None
    """The fraction of output values that have the same bits as those of `predict`."""
    assumed_target: str | None = None
    """The target that the suffix chose, if the model has none. `verify` uses its arithmetic."""
    why_not_exact: str | None = None
    """Why the file may differ from `predict`, such as float activations. None if it must not."""
    float_error: float | None = None
    """The relative RMS error of the worst output, against the model with float weights."""
    float_agreement: float | None = None
    """The fraction of answers that equal those of the model with float weights."""
    accuracy: float | None = None
    """The fraction of correct answers from the file, if the `verify` data has class labels."""
    float_accuracy: float | None = None
    """The fraction of correct answers from the model with float weights, on the same data."""
    board_arena_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """Arena sizes on a 32-bit board, for `"reference"`, `"cmsis-nn"` and `"cmsis-nn-helium"`."""
    packing: Packing | None = None
    """For a microcontroller: the effect of packing 4-bit weights, if the model has any."""
    golden_path: Path | None = None
    """The JSON file of test inputs and expected outputs, if `golden=True` wrote one."""
    target: str | None = None
    """The target that the file was written for."""
    verified_target: str | None = None
    """The target whose arithmetic `verify` used. It matches the CPU that exported the file."""
    cpu: str | None = None
    """The exporting CPU, `"x86-64"` or `"ARM64"`, if the runtime's arithmetic depends on it."""
    flash_bytes: int | None = None
    """For plain C: the size of all constants, plus an estimate of the code on a Cortex-M4."""
    layers: list[LayerMemory] = dataclasses.field(default_factory=list)
    """For plain C: the memory of each layer, in the order in which they run."""
    state_bytes: int = 0
    """For streaming plain C: the bytes of the arena that persist from one run to the next."""
    float_conversions: list[str] = dataclasses.field(default_factory=list)
    """For plain C: the layers that convert an input or an output with floating point."""
    generation: Generation | None = None
    """Details of a file that generates text. `samples` then counts prompts; answers are tokens."""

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
        if (self.max_error_steps or 0) <= FLOAT_ROUNDING and self.top1_agreement in (None, 1):
            return f"the outputs match to within float rounding{reason}"
        text = f"{1 - self.identical_fraction:.3%} of outputs differ"
        text += f" (the largest difference in quantization steps is {self.max_error_steps:.3g})"
        if self.top1_agreement is not None:
            text += f", and {1 - self.top1_agreement:.2%} of answers"
        return text + reason

    def _against_float(self) -> str:
        if self.float_error is None:
            return f"not measured; pass {'prompts' if self.generation else 'data'} as `verify`"
        output = "logits" if self.generation else "output"
        text = f"rounding changes the {output} by {self.float_error:.2%}"
        if self.float_agreement is not None:
            text += f", and {1 - self.float_agreement:.2%} of the predicted classes differ"
        return text + ", as last measured" * (self.samples is None)

    def __str__(self) -> str:
        rows = self._generation_rows(self.generation) if self.generation else self._rows()
        lines = (f"\n  {title + ':':<17}{text or 'none'}" for title, text in rows)
        table = f"\n{self._layer_table()}" if self.layers else ""
        on_device = " of flash" * (self.path.suffix.lower() in C_SUFFIXES)
        return f"{self.path}: {self.size_bytes:,} bytes{on_device}{''.join(lines)}{table}"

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
            text = f"{self.accuracy:.2%}, and {self.float_accuracy:.2%} with rounding off"
            rows.append(("accuracy", text))
        if self.speed is not None:
            slow = _kinds(self.speed.slow_ops)
            slow += " (without a fast kernel, which costs only time)" * bool(slow)
            rows += [("latency", str(self.speed)), ("slow ops", slow)]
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
