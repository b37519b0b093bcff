"""Plain C on emulated Cortex-M cores: each tuned loop has the bits of `predict`."""

import re
import subprocess

import checks
import keras
import numpy as np
import pytest
import recurrent_cases
import test_notebooks
import zoo
from c_cases import (
    BOARD,
    SCHEMES,
    STRICT,
    assert_exact,
    exported,
    keyword_network,
    low_bits,
    run_on,
)
from keras import layers as L
from keras import ops

from keras_qdq._compress.pricing import Pricer
from keras_qdq._export.c import library
from keras_qdq._targets import get_target

CORES = ["m4", "m55"]
TUNED = {name for name, own in library.definitions().items() if re.search("USES_", own.text)}
CROSS_CLANG = "clang --target=arm-none-eabi -isystem /usr/include/newlib -mfloat-abi=hard"
OTHER_COMPILERS = [
    "clang -std=c99 -O2",
    "clang++ -x c++",
    f"{CROSS_CLANG} -mcpu=cortex-m4 -std=c99 -O2",
    f"{CROSS_CLANG} -mcpu=cortex-m55 -std=c99",
    "arm-none-eabi-gcc -mcpu=cortex-m33 -std=c99",
    "arm-none-eabi-g++ -mcpu=cortex-m55 -mfloat-abi=hard -x c++",
]


def tuned_loops():
    """Each output has sizes that fill the loops' vectors, or that leave a tail."""
    image, odd, vector = keras.Input((7, 6, 16)), keras.Input((5, 7, 7)), keras.Input((75,))
    rows, deep = ops.reshape(image, (-1, 42, 16)), L.Conv2D(200, 1)(image[:, :3, :3])
    outputs = [
        L.Conv2D(40, 1, activation="relu6")(image),
        L.Conv2D(9, 3, 2, "same")(odd),
        L.Conv2D(12, (2, 3), dilation_rate=2, groups=2)(image),
        L.Dense(35)(vector),
        L.DepthwiseConv2D(3, padding="same")(image),
        L.DepthwiseConv2D((2, 5), 2, "same")(odd),
        L.DepthwiseConv2D(2, padding="same", dilation_rate=2)(odd),
        L.DepthwiseConv2D(3, padding="same")(deep),
        L.ReLU()(odd + L.Dense(7)(odd)),
        L.LayerNormalization()(rows),
        L.MultiHeadAttention(2, 11)(rows, rows),
    ]
    model = zoo.randomize(keras.Model([image, odd, vector], outputs))
    return model, [checks.normal(2, *x.shape[1:]) for x in model.inputs]


@pytest.mark.parametrize("scheme", [*SCHEMES.values(), low_bits(7, 3)], ids=[*SCHEMES, "w7a3"])
def test_each_tuned_loop(scheme, tmp_path):
    model, x = tuned_loops()
    q, report = exported(model, x, tmp_path, scheme)
    assert_exact(q, report, [1.5 * own for own in x], [*CORES, "m0"])
    for compiler in OTHER_COMPILERS if scheme in ("w4a8", "w8a16") else ():
        subprocess.run([*compiler.split(), *STRICT, "-c", "net.c"], cwd=tmp_path, check=True)
    missing = {
        name for name in TUNED if library.definitions()[name].text not in report.path.read_text()
    }
    if scheme == "int8":
        assert missing == {"PrepareWidePatch", "WideDotProduct"}
    assert scheme != "w8a16" or not missing & {"PrepareWidePatch", "WideDotProduct"}


@pytest.mark.parametrize(
    ("scheme", "flash", "ram", "on_m4", "on_m55"),
    [("int8", 38_000, 12_000, 7.0e6, 2.3e6), ("w4a4", 27_000, 7_500, 10e6, 4e6)],
)
def test_the_keyword_network_keeps_its_budget(scheme, flash, ram, on_m4, on_m55, tmp_path):
    """Counts of instructions are the same on every machine."""
    q, report = exported(keyword_network(), x := checks.normal(2, 49, 10, 1), tmp_path, scheme)
    m4, m55 = (run_on(core, report, x) for core in CORES)
    checks.assert_same_bits([m4.outputs[0], m55.outputs[0]], [q(x)] * 2)
    assert m4.flash_bytes <= flash and m4.ram_bytes <= ram and m4.stack_bytes < 1500
    assert m4.instructions <= on_m4 and m55.instructions <= on_m55
    board = 1000  # Its start-up code, and the loop that feeds the model.
    assert abs(m4.flash_bytes - board - report.flash_bytes) < 2000
    price = Pricer(get_target("c"), x).price(q)
    assert price.latency == pytest.approx(m4.instructions, rel=0.15)
    assert m4.flash_bytes - board <= price.flash_bytes and 0 <= m4.ram_bytes - price.ram_bytes < 64


def test_each_board_has_room_for_a_large_model(tmp_path):
    model, x = (
        checks.chain((700_000, 1), L.Reshape((1000, 700)), L.Dense(1)),
        checks.normal(1, 700_000, 1),
    )
    assert_exact(*exported(model, x, tmp_path), x, CORES)
    model, x = checks.chain((1000,), L.Dense(700)), checks.normal(1, 1000)
    assert_exact(*exported(model, x, tmp_path), x, CORES)


def test_a_gru_streams(tmp_path):
    model, x = recurrent_cases.single("gru", length := 40, samples=3)
    q, report = exported(model, x, tmp_path, streaming=True)
    for core in CORES:
        (steps,) = run_on(core, report, x.reshape(-1, 1, x.shape[-1]), steps=length).outputs
        np.testing.assert_array_equal(steps.reshape(3, length, -1), q(x))


def test_the_manual_takes_a_model_to_the_board(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (checks.TESTS.parent / "docs/microcontrollers.md").read_text()
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    main, shell, cmake = (
        next(text for kind, text in blocks if kind == wanted and mark in text)
        for wanted, mark in [("c", "main"), ("sh", "board/run"), ("cmake", "")]
    )
    monkeypatch.setenv("CHECKOUT", str(checks.TESTS.parent))
    exec("\n".join(text for kind, text in blocks if kind == "python"), namespace := {})
    assert namespace["run"].instructions > 0
    (tmp_path / "main.c").write_text(main)
    commands = "\n".join(line for line in shell.splitlines() if "apt install" not in line)
    assert subprocess.check_output(["sh", "-ec", commands], text=True).count("It is a 3") == 2
    head = "cmake_minimum_required(VERSION 3.20)\nproject(firmware C)\n"
    head += f"add_executable(firmware main.c {checks.TESTS}/export/host_board.c)\n"
    (tmp_path / "CMakeLists.txt").write_text(f"{head}include_directories({BOARD})\n{cmake}")
    tool = checks.TESTS.parent / ".venv/bin/cmake"
    for arguments in (["-B", "build"], ["--build", "build"]):
        subprocess.run([tool if tool.exists() else "cmake", *arguments], check=True)
    assert "It is a 3" in subprocess.check_output(["build/firmware"], text=True)


@pytest.mark.parametrize("path", test_notebooks.ON_A_BOARD, ids=lambda path: path.stem)
def test_the_notebook_runs_at_a_reduced_size(path, tmp_path):
    (tmp_path / "board").symlink_to(BOARD)
    test_notebooks.run_notebook(path, tmp_path, reduced=True)
