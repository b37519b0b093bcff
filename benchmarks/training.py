"""The cost of a training step, of the first one, and in memory, beside float Keras and peers.

python benchmarks/training.py [--tfmot-python PATH] [--chart docs/training.png]
"""

import argparse
import contextlib
import json
import subprocess
import sys
from pathlib import Path

from networks import NETWORKS
from timing import interleaved_medians

VARIANTS = ("float", "keras_qdq, live", "keras_qdq, frozen", "stock ops")
KERAS_2_VARIANTS = ("Keras 2 float", "tfmot")


class Worker:
    def __init__(
        self, python: str, network: str, variant: str, stack: contextlib.ExitStack
    ) -> None:
        command = [python, str(Path(__file__).with_name("training_worker.py")), network, variant]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        self._read()

    def step(self) -> None:
        print(file=self._process.stdin, flush=True)
        self._read()

    def _read(self) -> None:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"This failed; run it to see why: {self._process.args}")
        self.figures = json.loads(line)


def measure(network: str, pythons: dict[str, str], seconds: float) -> dict[str, dict[str, float]]:
    with contextlib.ExitStack() as stack:
        workers = {name: Worker(python, network, name, stack) for name, python in pythons.items()}
        steps = {name: worker.step for name, worker in workers.items()}
        medians = interleaved_medians(steps, seconds=seconds, burst=3)
    return {name: {"step": medians[name], **worker.figures} for name, worker in workers.items()}


def draw(results: dict[str, dict[str, dict[str, float]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 2.6), layout="constrained")
    panels = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)[0]
    for axes, (network, rows) in zip(panels, results.items(), strict=True):
        ratios = [row["step"] / rows["float"]["step"] for row in rows.values()]
        colors = ["tab:blue" if name.startswith("keras_qdq") else "silver" for name in rows]
        axes.bar_label(axes.barh(list(rows), ratios, color=colors), fmt="%.2f", padding=2)
        axes.set(title=network, xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("Time of a training step, relative to float Keras 3 (less is better)", size=10)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--networks", nargs="+", default=["MobileNetV2", "ResNet-8", "MLP"], choices=NETWORKS
    )
    parser.add_argument("--tfmot-python", help="a Python with tensorflow-model-optimization")
    parser.add_argument("--seconds", type=float, default=30, help="of timing, for each network")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    pythons = dict.fromkeys(VARIANTS, sys.executable)
    pythons |= dict.fromkeys(KERAS_2_VARIANTS if options.tfmot_python else (), options.tfmot_python)

    print("| Network | Variant | Step | First step | Peak memory |\n|---|---|--:|--:|--:|")
    results = {}
    for network in options.networks:
        results[network] = rows = measure(network, pythons, options.seconds)
        base = rows["float"]
        units = f"{base['step'] * 1e3:.1f} ms | {base['first_step']:.1f} s | {base['peak']:.0f} MiB"
        print(f"| {network} | float | {units} |")
        for name, row in list(rows.items())[1:]:
            ratios = " | ".join(f"{row[key] / base[key]:.2f}" for key in base)
            print(f"| | {name} | {ratios} |", flush=True)
    if options.chart:
        draw(results, options.chart)


if __name__ == "__main__":
    main()
