"""`compress`: its arguments, and what it says when no model meets the budget."""

import math
import warnings
from typing import Any

import keras

from keras_qdq._compress import result
from keras_qdq._compress.judge import Judge
from keras_qdq._compress.result import Compression, Trial
from keras_qdq._compress.samples import split_samples
from keras_qdq._compress.search import Budget, Search
from keras_qdq._progress import without_weights_progress
from keras_qdq._rewrite.quantize import check_source
from keras_qdq._schemes import check_choice, check_flags
from keras_qdq._search.api import check_budget
from keras_qdq._targets import NAMES, get_target
from keras_qdq._targets.target import Target


def compress(
    model: keras.Model,
    data: Any,
    *,
    target: str,
    metric: Any = None,
    max_drop: float = 0.01,
    minimize: str = "latency",
    flash: int | None = None,
    ram: int | None = None,
    higher_is_better: bool | None = None,
    samples: int = 10_000,
    verbose: bool = True,
) -> Compression:
    """Finds the fastest or the smallest quantized model that is nearly as good as the float one.

    It tries the schemes that the target runs, mixes of them, and `optimize_weights`. It tunes each
    model on a part of the data and scores it on the rest. A model passes only if its drop, plus a
    margin for chance, is within `max_drop`. More samples make that margin smaller.

    Args:
        model: The trained float model. It is left as it was.
        data: Whatever `evaluate` or `predict` takes. It should be data that the model has not
            trained on. Sample weights are ignored.
        target: Where the model will run, as in `quantize_model`.
        metric: A Keras metric or loss, the name of one, or a function of `(y_true, y_pred)`. By
            default it is accuracy if the labels are classes. For a classifier with no labels, it is
            the share of answers that agree with the float model's. Otherwise it is 1 - the
            relative RMS error against the float model.
        max_drop: How much worse the metric may get, in its own units. For accuracy, 0.01 is one
            percentage point.
        minimize: `"latency"` or `"size"`. Latency is measured on this machine, and for a
            microcontroller it is estimated.
        flash: The most bytes for the file. For a microcontroller that includes the runtime's code.
        ram: For a microcontroller, the most bytes for the arena, the inputs and the outputs.
        higher_is_better: Whether the metric grows with quality. By default this is found out.
        samples: The most samples to read. Repeated ones count once.
        verbose: Whether to print each trial as it ends.

    Returns:
        The `model`, its `scheme` and `rules`, and all `trials`. It prints as a table, and has
        `plot()`. If no model meets the budget, it holds the nearest one, `meets_budget` is False,
        and a warning says how near it came.

    Raises:
        ValueError: If there are too few samples to tell a drop of `max_drop`, or if the target
            can't run the model.

    Example:

    >>> best = compress(model, (x_val, y_val), target="litert", max_drop=0.01)  # doctest: +SKIP
    >>> qdq.export(best.model, "model.tflite")  # doctest: +SKIP
    """
    check_source(model)
    check_choice("target", target, NAMES)
    check_choice("minimize", minimize, ("latency", "size"))
    check_choice("higher_is_better", higher_is_better, (None, False, True))
    check_flags(verbose=verbose)
    check_budget("max_drop", max_drop, "above 0, such as 0.01 for a point of accuracy")
    check_budget("flash", flash, "a positive number of bytes")
    check_budget("ram", ram, "a positive number of bytes")
    check_budget("samples", samples, "a positive number")
    budget = Budget(max_drop, minimize, flash or math.inf, ram or math.inf)
    _check_target(runtime := get_target(target), budget)

    tuning, scoring = split_samples(model, data, int(samples))
    judge = Judge(model, scoring, metric, higher_is_better, max_drop)
    if verbose:
        print(f"The float model's {judge.measure.name} is {judge.float_score:.4g}.", flush=True)
    with without_weights_progress():
        (search := Search(model, tuning, runtime, budget, judge, verbose)).run()
    assert search.best
    best, quantized = search.best
    if meets_budget := best.outcome == result.WITHIN:
        best.outcome = result.CHOSEN
    else:
        warnings.warn(_describe_miss(best, budget, judge), stacklevel=2)
    worst_score = judge.float_score + (-max_drop if judge.higher_is_better else max_drop)
    scores = judge.measure.name, judge.float_score, worst_score
    unit = search.pricer.latency_unit
    return Compression(quantized, best, search.trials, meets_budget, *scores, unit)


def _check_target(target: Target, budget: Budget) -> None:
    if budget.ram < math.inf and not target.has_firmware:
        raise ValueError(
            f"`ram` is a limit for microcontrollers, and {target.runtime} does not state what it "
            "needs. Leave it out, and limit the size of the file with `flash`."
        )
    if budget.minimize == "latency" and not (target.has_firmware or target.cpu):
        raise ValueError(
            f"{target.runtime} can't be timed here. Pass `minimize='size'`, or another target."
        )


def _describe_miss(nearest: Trial, budget: Budget, judge: Judge) -> str:
    if nearest.outcome == result.TOO_LARGE:
        limits = [
            ("flash", nearest.size_bytes, budget.flash),
            ("ram", nearest.ram_bytes, budget.ram),
        ]
        over = [
            f"{size:,} bytes for {name}={limit:,}"
            for name, size, limit in limits
            if (size or 0) > limit
        ]
        return (
            f"No model fits into the memory that was given. The nearest is {nearest.name}, with "
            f"{' and '.join(over)}, and a drop of {nearest.drop:.2g}. Training saves no memory, so "
            "raise the limit or start from a smaller model."
        )
    cure = (
        "Training can win back up to all of that, at the same size and speed: compile "
        "`result.model` with a low learning rate, and `fit` it."
    )
    if nearest.outcome == result.UNSURE:
        cure = (
            f"That may be within the budget, but it takes over {nearest.samples:,} samples to tell."
        )
    elif nearest.outcome == result.RUINED:
        cure = f"Its outputs are so far from float that `export` would refuse it. {cure}"
    return (
        f"No model keeps its {judge.measure.name} within max_drop={budget.max_drop:g}. The nearest "
        f"is {nearest.name}, which drops by {nearest.drop:.2g} ± {nearest.margin:.2g}. {cure}"
    )
