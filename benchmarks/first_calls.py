"""What a user waits for once, tracing and compiling included, as a multiple of float's time.

python benchmarks/first_calls.py [--target litert] [--rounds 3]

Each call is timed in a new process, so that it finds nothing in any cache.
"""

import argparse
import concurrent.futures
import multiprocessing
import resource
import time
import warnings

import numpy as np

CASES = (
    ("predict", "Deep transformer"),
    ("predict", "Long transformer"),
    ("calibrate", "Transformer"),
    ("calibrate", "ViT-base"),
    ("train", "Attention"),
    ("train", "Transformer"),
)
TITLES = {
    "predict": "First `predict`",
    "calibrate": "`calibrate`, over the first `predict`",
    "train": "First training step under XLA",
}


def cost_of(job: str, network: str, target: str | None) -> tuple[float, float]:
    """Returns seconds, and the process's peak memory in MiB. With no target, the model is float."""
    import keras
    from networks import NETWORKS

    import keras_qdq as qdq

    warnings.filterwarnings("ignore", "Rounding ruins")  # The networks are untrained.
    model, batch_size = NETWORKS[network](keras)
    x = np.random.default_rng(0).uniform(-1, 1, (batch_size, *model.input_shape[1:])).astype("f")
    if target:
        model = qdq.quantize_model(model, target=target)
    if target and job != "calibrate":
        qdq.calibrate(model, x[:1], verbose=False)
    if job == "train":
        model.compile("adam", "sparse_categorical_crossentropy", jit_compile=True)
    start = time.perf_counter()
    if job == "train":
        model.train_on_batch(x, np.arange(batch_size) % 10)
    elif job == "calibrate" and target:
        qdq.calibrate(model, x, verbose=False)
    else:
        model.predict(x, verbose=0)
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="litert")
    parser.add_argument("--rounds", type=int, default=3)
    options, context = parser.parse_args(), multiprocessing.get_context("spawn")
    print("| Call | Network | Float | Quantized | Peak memory over float |\n|---|---|--:|--:|--:|")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for job, network in CASES:
            targets = [None, options.target] * options.rounds
            runs = [pool.submit(cost_of, job, network, target).result() for target in targets]
            in_float, quantized = (np.median(runs[first::2], axis=0) for first in (0, 1))
            cells = f"{in_float[0]:.1f} s | {quantized[0] / in_float[0]:.1f}"
            cells += f" | {quantized[1] - in_float[1]:.0f} MiB"
            print(f"| {TITLES[job]} | {network} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
