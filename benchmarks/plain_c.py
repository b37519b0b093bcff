"""MLPerf Tiny's four networks as plain C: flash, RAM and instructions on emulated Cortex-M cores.

python benchmarks/plain_c.py TINY

TINY is a checkout of github.com/mlcommons/tiny. examples/board/run names the tools that this needs.
The inputs are noise, which changes no size and hardly any count.
"""

import argparse
import runpy
import tempfile
from pathlib import Path

import keras
import mlperf_tiny
import numpy as np

import keras_qdq as qdq

run = runpy.run_path(str(Path(__file__).parents[1] / "examples/board/emulator.py"))["run"]
NOISE = {"Keyword spotting": (0, 8), "ResNet-8": (128, 50), "Anomaly detection": (-30, 8)}
"""The mean and the deviation of each network's inputs."""
NOISE["Visual wake words"] = (0.5, 0.2)


def row(name: str, model: keras.Model, scheme: str, folder: Path) -> str:
    x = np.float32(np.random.default_rng(0).normal(*NOISE[name], (32, *model.input_shape[1:])))
    q = qdq.quantize_model(model, scheme, target="c")
    qdq.calibrate(q, x, verbose=False)
    report = qdq.export(q, folder / "net.c", max_error=np.inf)
    m4, m55, m0 = results = [run(report, [x[:2]], core) for core in ("m4", "m55", "m0")]
    assert all(np.array_equal(result.outputs[0], q(x[:2])) for result in results)
    sizes = m4.flash_bytes, m4.ram_bytes, report.arena_bytes, m4.stack_bytes
    cells = [f"{size:,}" for size in sizes]
    cells += [f"{own.instructions / 1e6:.3g} M" for own in (m4, m55, m0)]
    return f'| {name} | `"{scheme}"` | {" | ".join(cells)} |'


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tiny", type=Path)
    networks = mlperf_tiny.networks(parser.parse_args().tiny)
    print(
        "| Network | Scheme | Flash | RAM | Arena | Stack | M4 | M55 | M0+ |\n|---|---|", "--:|" * 7
    )
    with tempfile.TemporaryDirectory() as folder:
        for name, model in networks.items():
            for scheme in ("int8", "w4a8", "w4a4"):
                print(row(name, model, scheme, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
