"""LiteRT and ONNX Runtime on emulated 64-bit ARM CPUs. `make test-arm` installs them."""

import os
import pickle
import subprocess
from pathlib import Path

INSTALLED = Path(__file__).parents[2] / "build/aarch64"
_DOT_PRODUCTS = "atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
# For each CPU: QEMU's name for it, its part number, and its features beyond the first ARMv8.
CPUS = {
    "a53": ("cortex-a53", "0xd03", ""),
    "a76": ("cortex-a76", "0xd0b", _DOT_PRODUCTS),
    # QEMU 7.2 computes SME wrongly.
    "sve2": ("max,sme=off,pauth=off", "0xd48", f"{_DOT_PRODUCTS} sve sve2 i8mm bf16"),
}


class Phone:
    def __init__(self, cpu, folder):
        """The runtimes choose their kernels by `/proc/cpuinfo`. QEMU looks in `folder` first."""
        model, part, features = CPUS[cpu]
        for name in ("lib", "usr", "etc"):
            (folder / name).symlink_to(INSTALLED / name)
        fields = {
            "Features": f"fp asimd aes pmull sha1 sha2 crc32 cpuid {features}",
            "CPU implementer": "0x41",
            "CPU architecture": 8,
            "CPU variant": "0x0",
            "CPU part": part,
            "CPU revision": 1,
        }
        core = "".join(f"{key}\t: {value}\n" for key, value in fields.items())
        (folder / "proc").mkdir()
        cores = (f"processor\t: {n}\n{core}\n" for n in range(os.cpu_count()))
        (folder / "proc/cpuinfo").write_text("".join(cores))
        python = [INSTALLED / "usr/bin/python3", Path(__file__).with_name("worker.py")]
        self.process = subprocess.Popen(
            ["qemu-aarch64", "-cpu", model, "-L", folder, *python],
            env={
                "PATH": os.environ["PATH"],
                "PYTHONPATH": str(INSTALLED / "site"),
                "OPENBLAS_CORETYPE": "ARMV8",
                "OMP_NUM_THREADS": "1",
            },
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def __call__(self, report, inputs):
        """Takes and returns the file's own types."""
        named = {port.name: x for port, x in zip(report.inputs, inputs, strict=True)}
        pickle.dump((str(report.path), named), self.process.stdin)
        self.process.stdin.flush()
        return pickle.load(self.process.stdout)
