"""`compress`: checks its arguments, runs the search, and warns if no model meets the budget."""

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
    """Finds the fastest or smallest quantized model that is nearly as good as the float model.

    It does no training. The result is an ordinary quantized model, which you can `export` or `fit`.
    If no quantized model is as fast as float, its layers stay in float.

    **The schemes that it tries** depend on the target:

    - `"c"`: weights of 2, 3, 4, 6 and 8 bits, and `"w8a16"`. To meet `ram`, it narrows the largest
      activations, down to 2 bits.
    - `"micro"` and `"ethos-u"`: `"w4a8"`, `"int8"`, `"int8-per-tensor"` and `"w8a16"`.
    - Other targets: those four, the dynamic and weight-only schemes, and float. For ONNX Runtime on
      x86, it also tries 7-bit weights.

    **The search** has three stages:

    1. It writes a file for each scheme, and notes the file's size and latency.
    2. It scores the schemes from the cheapest up, until one meets the budget. Each model gets
       `calibrate`, and `optimize_weights` if that falls short or the model has fewer than 8 bits.
       Fewer bits are tried only if they save at least 8% against more bits.
    3. If a cheaper scheme has missed the budget, it gives more bits to only the layers that need
       them, as `search_rules` does. It tries up to four such mixes.

    **The margin for chance.** A quarter of the samples, and at most 512, tune each model, and the
    others score it. A model passes if

        drop + 1.28 * standard_error <= max_drop

    So the true drop of a model that just passes is within the budget about 9 times in 10. More
    samples make the margin smaller. The float model is scored on the same samples, and the standard
    error of the difference comes from a jackknife over 32 groups of them. A model that passes has
    been scored on all the scoring samples. Scoring stops early only for a model whose drop is 3
    standard errors over `max_drop`.

    **Latency.** For LiteRT and ONNX Runtime it is the time for one sample on one thread of this
    machine, even if the target names another CPU. Schemes rank differently on other CPUs, so run
    `compress` on a machine like your device. For an Ethos-U it is Vela's estimate of the cycles.
    For a Cortex-M it is an estimate of the instructions on an M4. A microcontroller's code size is
    an estimate too, and varies with the compiler and the core, so check your linker's map.

    Args:
        model: The trained float model. It is not changed.
        data: Samples that the model has not trained on, in any form that `calibrate` takes, with or
            without labels. A few thousand give the best result. Sample weights are ignored.
        target: Where the model will run, as in `quantize_model`.
        metric: A Keras metric or loss, the name of one, or a function of `(y_true, y_pred)`. For a
            model with several outputs it must be a function, which gets all of them. By default it
            is accuracy if the labels are classes. If there are no labels, and the model ends in a
            softmax or was compiled with a cross-entropy over classes, it is the share of answers
            that agree with the float model's. Otherwise it is 1 minus the relative RMS error of the
            worst output against the float model.
        max_drop: How much worse than the float model's the metric may get, in the metric's units.
            For accuracy, 0.01 is one percentage point.
        minimize: `"latency"` or `"size"`.
        flash: The most bytes for the file. For a microcontroller, that includes the code of the
            runtime and its kernels, but not your application.
        ram: For a microcontroller, the most bytes for the arena, the inputs and the outputs. The
            stack is not counted. For TFLite Micro, the largest of the arenas on a board counts.
        higher_is_better: Whether a higher `metric` is better. By default this is inferred from the
            metric, or else from the float model's score on mismatched labels.
        samples: The most samples to read. They come from all over `data`, and a repeated sample
            counts once. A stream of unknown length is read from its start, so shuffle it.
        verbose: Whether to print each trial as it ends.

    Returns:
        A `Compression` with the `model`, its `scheme` and `rules`, and all `trials`. It prints as a
        table, and has `plot()`. If no model meets the budget, it holds the nearest one,
        `meets_budget` is False, and a warning says how near that model came.

    Raises:
        ValueError: If there are so few samples that not even a flawless model could pass; the
            message says how many are needed. Also if the start of a stream is sorted by class, if
            `metric` does not suit the labels or outputs, if the target can't run the model, or if
            the latency or RAM that was asked for can't be measured for the target.

    Examples:
        >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
        >>> x = np.random.default_rng(0).normal(size=(256, 64))
        >>> options = {"minimize": "size", "max_drop": 0.05, "verbose": False}
        >>> compress(model, x, target="litert", **options).meets_budget
        True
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
        score = f"{judge.measure.name} is {judge.float_score:.4g}"
        print(f"On the samples that score the trials, the float model's {score}.", flush=True)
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
            f"`ram` is a limit for microcontrollers, and {target.runtime} does not report how much "
            "RAM it needs. Leave `ram` out, and limit the size of the file with `flash`."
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
        "Training can win back some or all of that drop, at the same size and speed: compile "
        "`result.model` with a low learning rate, and `fit` it."
    )
    if nearest.outcome == result.UNSURE:
        cure = (
            f"That may be within the budget, but {nearest.samples:,} samples are too few to tell. "
            "Give more data."
        )
    elif nearest.outcome == result.RUINED:
        cure = f"Its outputs are so far from float that `export` would refuse it. {cure}"
    return (
        f"No model keeps its {judge.measure.name} within max_drop={budget.max_drop:g}. The nearest "
        f"is {nearest.name}, which drops by {nearest.drop:.2g} ± {nearest.margin:.2g}. {cure}"
    )
