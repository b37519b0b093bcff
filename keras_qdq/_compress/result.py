"""What `compress` returns: the model, and its trials as a table and as a plot."""

import dataclasses
from typing import Any

import keras

from keras_qdq._compress.schemes import title_of
from keras_qdq._report.tables import Column, as_html, as_text, pyplot, with_short_numbers
from keras_qdq._schemes import Rule, Scheme, get_scheme

CHOSEN, WITHIN, OVER = "chosen", "within the budget", "drops too much"
UNSURE, RUINED, NOT_SCORED = "too close to tell", "ruined", "not scored"
TOO_LARGE, REFUSED = "does not fit", "the target refuses it"
_MARKERS = {CHOSEN: ("*", "C2", 220), WITHIN: ("o", "C0", 50)}
_FAILED = ("X", "C3", 50)


@dataclasses.dataclass(eq=False)
class Trial:
    """One model that `compress` tried. A field is None if the search did not need to measure it."""

    scheme: Scheme | str
    """The scheme of the layers that no rule matches."""
    rules: list[Rule]
    """The rules that give some layers another scheme."""
    outcome: str = NOT_SCORED
    """What became of the trial, such as `"chosen"`, `"drops too much"` or `"does not fit"`.

    The other values are `"within the budget"`, `"too close to tell"` (the drop is within the
    budget, but not with its margin), `"ruined"` (`export` would refuse the model),
    `"the target refuses it"` and `"not scored"` (a better trial made that unnecessary).
    """
    latency: float | None = None
    """The latency for one sample, in the `latency_unit` of the result."""
    size_bytes: int | None = None
    """The size of the file. For a microcontroller it is the flash, with an estimate of the code."""
    ram_bytes: int | None = None
    """For a microcontroller, the bytes for the arena, the inputs and the outputs."""
    tuning: str | None = None
    """The function that tuned the model: `"calibrate"` or `"optimize_weights"`."""
    score: float | None = None
    """The model's value of the metric: the float model's score, worsened by `drop`."""
    drop: float | None = None
    """How much worse the metric is than the float model's, in the metric's units."""
    margin: float | None = None
    """The margin for chance. On unseen data, the drop is under `drop + margin` 9 times in 10."""
    samples: int | None = None
    """How many samples the model was scored on."""

    @property
    def name(self) -> str:
        """The trial's name in the table, such as `"w4a8 + 2 rules"`."""
        rules = f" + {len(self.rules)} rule{'s' * (len(self.rules) > 1)}" * bool(self.rules)
        return title_of(get_scheme(self.scheme)) + rules

    def cells(self, latency_unit: str) -> dict[str, str]:
        """Returns the trial's row of the table, as a dict from heading to text."""

        def written(value: Any, style: str) -> str:
            return "" if value is None else format(value, style)

        margin = "" if self.margin is None else f" ± {self.margin:.2g}"
        return {
            "Trial": self.name,
            "Tuning": self.tuning or "",
            "Score": written(self.score, ".4g"),
            "Drop": written(self.drop, ".2g") + margin,
            "Samples": written(self.samples, ","),
            latency_unit: written(self.latency, ".3g" if latency_unit == "ms" else ",.0f"),
            "Bytes": written(self.size_bytes, ","),
            "RAM": written(self.ram_bytes, ","),
            "Outcome": self.outcome,
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Compression:
    """The result of `compress`. Print it, show it in a notebook, or call `plot`."""

    model: keras.Model
    """The quantized model, which is ready for `export` and for `fit`."""
    best: Trial
    """The trial that `model` comes from."""
    trials: list[Trial]
    """Every model that was tried."""
    meets_budget: bool
    """Whether `model` meets the budget. If no model does, `model` is the one that came nearest."""
    metric: str
    """The name of the metric that the models were scored by."""
    float_score: float
    """The float model's value of the metric."""
    worst_score: float
    """The worst score that the budget allows."""
    latency_unit: str
    """`"ms"` on this machine, `"instructions"` on a Cortex-M4, or `"cycles"` on an Ethos-U."""

    @property
    def scheme(self) -> Scheme | str:
        """The scheme that, with `rules`, makes `quantize_model` give the formats of `model`."""
        return self.best.scheme

    @property
    def rules(self) -> list[Rule]:
        """The rules that, with `scheme`, make `quantize_model` give the formats of `model`."""
        return self.best.rules

    def plot(self) -> Any:
        """Plots each scored trial's score against its size and its latency.

        Returns:
            The matplotlib figure.

        Raises:
            ImportError: If matplotlib is not installed.
        """
        scored = [trial for trial in self.trials if trial.score is not None]
        labels = {"size_bytes": "Size (bytes)", "latency": f"Latency ({self.latency_unit})"}
        if self.best.latency is None:
            del labels["latency"]
        figure, (axes,) = pyplot().subplots(
            1, len(labels), figsize=(10, 4.5), sharey=True, squeeze=False, layout="constrained"
        )
        for axis, (field, label) in zip(axes, labels.items(), strict=True):
            axis.axhline(self.float_score, color="gray", linewidth=1, label="float model")
            axis.axhline(self.worst_score, color="C3", linewidth=1, linestyle="--", label="budget")
            for number, trial in enumerate(scored):
                point = getattr(trial, field), trial.score
                marker, color, area = _MARKERS.get(trial.outcome, _FAILED)
                own = f"{number + 1}: {trial.name}, {trial.outcome}"
                axis.scatter(*point, marker=marker, color=color, s=area, zorder=3, label=own)
                axis.annotate(number + 1, point, xytext=(6, 4), textcoords="offset points")
            axis.set_xlabel(label)
            axis.margins(0.12)
            axis.set_xlim(left=0)
            if label != "Latency (ms)":
                with_short_numbers(axis)
            axis.spines[["top", "right"]].set_visible(False)
        axes[0].set_ylabel(self.metric, parse_math=False)
        figure.suptitle(f"Trials of model {self.model.name!r}", parse_math=False)
        entries = axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside right center", frameon=False)
        return figure

    def __repr__(self) -> str:
        return as_text(self._title(), self._columns(), self._notes())

    def _repr_html_(self) -> str:
        return as_html(self._title(), self._columns(), self._notes())

    def _title(self) -> str:
        verdict = "The best" if self.meets_budget else "No model meets the budget. The nearest"
        return (
            f"{verdict} is {self.best.name}. Its {self.metric} is {self.best.score:.4g}. The float "
            f"model has {self.float_score:.4g}, and the budget allows {self.worst_score:.4g}."
        )

    def _notes(self) -> list[str]:
        notes = ["After ± is a margin for chance. The drop plus the margin must be within budget."]
        if unsure := ", ".join(trial.name for trial in self.trials if trial.outcome == UNSURE):
            notes.append(f"More samples may show that these are within the budget: {unsure}.")
        if any(trial.rules for trial in self.trials):
            notes.append("The search adds rules to give single layers other bits; see `.rules`.")
        if any(trial.outcome == NOT_SCORED for trial in self.trials):
            notes.append("A trial is not scored if it can't be clearly better than another one.")
        if self.best.ram_bytes is not None:
            notes.append(
                f"The {self.latency_unit} are rough estimates. Bytes are the flash, with an "
                "allowance for the code's size, and RAM is the arena with the inputs and outputs. "
                "Your application and the stack come on top."
            )
        return notes

    def _columns(self) -> list[Column]:
        rows = [trial.cells(self.latency_unit) for trial in self.trials]
        return [
            ([heading, *cells], heading not in ("Trial", "Tuning", "Outcome"))
            for heading in rows[0]
            if any(cells := [row[heading] for row in rows])
        ]
