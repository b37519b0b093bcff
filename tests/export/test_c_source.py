"""The two files of plain C as firmware meets them, and the errors of their export."""

import dataclasses
import re
import subprocess

import checks
import keras
import numpy as np
import pytest
import recurrent_cases
import tensorflow as tf
import zoo
from c_cases import SANITIZED, STRICT, assert_exact, exported, run_on
from keras import layers as L
from target_cases import targeted

import keras_qdq as qdq
from keras_qdq._export.c import constants, library

X = checks.normal(8, 8, 8, 1)


def build_and_run(folder, main, *sources, compiler="gcc"):
    (folder / "main.c").write_text(main)
    command = [compiler, *STRICT, *SANITIZED, "main.c", *sources, "-o", "main"]
    subprocess.run(command, cwd=folder, check=True)
    return subprocess.run([folder / "main"], cwd=folder).returncode


def small(*layers):
    return checks.chain((8, 8, 1), L.Conv2D(4, 3), L.Flatten(), *layers or [L.Dense(3)])


def test_the_source_stands_alone(tmp_path):
    """It has no writable data, no float, and needs nothing but three functions of string.h."""
    exported(zoo.randomize(zoo.convnet()), X, tmp_path, "w4a4", golden=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.c", "net.h"]
    code = re.sub(r"/\*.*?\*/", "", (tmp_path / "net.c").read_text(), flags=re.DOTALL)
    assert not re.search(r"\b(float|double)\b", code)
    subprocess.run(
        ["g++", *STRICT, "-x", "c++", "-fsyntax-only", "net.c"], cwd=tmp_path, check=True
    )
    flags = ["-std=c99", "-O2", "-fno-pie", "-fno-stack-protector", "-Wconversion", "-Wshadow"]
    subprocess.run(["gcc", *STRICT, *flags, "-c", "net.c"], cwd=tmp_path, check=True)
    listing = subprocess.check_output(["nm", "net.o"], cwd=tmp_path, text=True)
    symbols = [line.split()[-2:] for line in listing.splitlines()]
    assert {kind for kind, _ in symbols} <= set("tTrRU")
    assert {name for kind, name in symbols if kind == "U"} <= {"memcpy", "memset", "memcmp"}
    assert all(name.startswith("net_") for kind, name in symbols if kind in "TR")


def test_the_source_has_only_the_kernels_that_it_uses(tmp_path):
    exported(checks.chain((4,), L.Dense(2)), checks.normal(4, 4), tmp_path)
    text = (tmp_path / "net.c").read_text()
    assert "Convolve(" in text
    assert not re.search(r"Depthwise\(|Pool|Softmax|Traverse|Wide|self_test", text)


def test_the_kernels_are_c_files_that_compile_by_themselves():
    files = sorted((checks.TESTS.parent / "keras_qdq/_export/c/kernels").glob("*.c"))
    flags = ["-std=c99", "-Wno-unused-function", "-fsyntax-only"]
    subprocess.run(["gcc", *STRICT, *flags, *files], check=True)
    assert {path.name for path in files} < {own.file for own in library.definitions().values()}


TWO_MODELS = """
#include <stdalign.h>
#include "first.h"
#include "second_net.h"

int main(void) {
  alignas(16) static uint8_t arena[FIRST_ARENA_BYTES + SECOND_NET_ARENA_BYTES];
  FIRST_OUTPUT_0_TYPE a[FIRST_OUTPUT_0_SIZE];
  SECOND_NET_OUTPUT_0_TYPE b[SECOND_NET_OUTPUT_0_SIZE];
  return first_self_test(arena, a) + 2 * second_net_self_test(arena, b);
}
"""


def test_two_models_link_and_test_themselves_in_c_and_in_cpp(tmp_path):
    exported(small(), X, tmp_path, name="first.c", verify=X)
    model, x = recurrent_cases.single("simple")
    exported(model, x, tmp_path, "w4a4", name="second-net.cc", streaming=True, golden=True)
    main, sources = TWO_MODELS.replace("second_net.h", "second-net.h"), ["first.c", "second-net.cc"]
    assert build_and_run(tmp_path, main, *sources, compiler="g++") == 3
    text = (tmp_path / "first.c").read_text()
    damaged = re.sub(r"(dense_biases\[.*\n\s*)-?\d+", r"\g<1>99999", text, count=1)
    (tmp_path / "first.c").write_text(damaged)
    assert build_and_run(tmp_path, main, "-x", "c", *sources) == 2


def test_names_stay_text(tmp_path):
    names, key = ["int", "Convolve", "1.dots>and-dashes", "memory"], '*/ #error "größe" ??/ {0}\n'
    inputs = keras.Input((4,))
    y = zoo.chain(*(L.Dense(3, name=name) for name in names))(inputs)
    model, x = keras.Model(inputs, {"scores": y, key: inputs}), checks.normal(4, 4)
    q, report = exported(model, x, tmp_path, name="7 up*é{x}.c", verify=x)
    assert {*names, key} <= {layer.name for layer in report.layers}
    assert_exact(q, report, x)


def test_an_input_beyond_its_bits_saturates(tmp_path):
    q, report = exported(small(), X, tmp_path, "w4a4")
    port = report.inputs[0]
    assert (port.dtype, port.num_bits, port.limits) == ("int8", 4, (-8, 7))
    report.inputs[0] = dataclasses.replace(port, num_bits=None)
    assert np.abs(report.inputs[0].encode(9 * X)).max() > 8
    assert_exact(q, report, 9 * X)


def test_a_stream_can_start_from_a_state_of_the_firmware(tmp_path):
    frames, start = keras.Input((2, 3)), keras.Input((4,), name="start")
    model = keras.Model([frames, start], L.SimpleRNN(4)(frames, initial_state=start))
    x = [checks.normal(1, 2, 3), checks.normal(1, 4) / 2]
    q, report = exported(model, x, tmp_path, streaming=True)
    assert len(report.inputs) == len(report.outputs) == 1
    codes, expected = report.inputs[0].encode(x[0]), report.outputs[0].encode(q(x))
    main = f"""
    #include <math.h>
    #include <string.h>
    #include "net.h"
    int main(void) {{
      static _Alignas(16) uint8_t arena[NET_ARENA_BYTES];
      const int8_t frames[] = {{{", ".join(map(str, codes.ravel()))}}};
      const int8_t expected[] = {{{", ".join(map(str, expected.ravel()))}}};
      const float start[] = {{{", ".join(f"{v:.9e}f" for v in x[1].ravel())}}};
      NET_STATE_0_TYPE state[NET_STATE_0_SIZE];
      int8_t y[4];
      for (int n = 0; n < 4; ++n) {{
        state[n] = nearbyintf(start[n] / NET_STATE_0_SCALE) + NET_STATE_0_ZERO_POINT;
      }}
      net_reset(arena);
      memcpy(arena + NET_STATE_0_OFFSET, state, sizeof state);
      for (int time = 0; time < 2; ++time) net_run(arena, frames + 3 * time, y);
      return memcmp(y, expected, 4) != 0;
    }}"""
    assert build_and_run(tmp_path, main, "net.c", "-lm") == 0


def test_a_model_without_a_target_is_written_as_plain_c(tmp_path):
    q = targeted(small(), X, None, "w4a4")
    report = qdq.export(q, tmp_path / "net.c", verify=X, max_error=np.inf)
    assert (report.assumed_target, report.identical_fraction) == ("c", 1)
    assert re.search(r"flash: .* of code.*\n  conv2d +[\d,]+ +[\d,]+\n", str(report), re.DOTALL)
    with pytest.raises(qdq.ExportError, match=r"4-bit activations.*target 'c'"):
        qdq.export(q, tmp_path / "net.tflite")
    qdq.set_target(q, "c")
    with pytest.raises(qdq.ExportError, match=r"Export to a \.c file"):
        qdq.export(q, tmp_path / "net.tflite")
    checks.assert_same_bits(checks.reloaded(q, tmp_path)(X), q(X))


def test_float_ports(tmp_path):
    q, report = exported(small(), X, tmp_path, "w4a4", integer_io=False)
    assert [port.dtype for port in report.inputs + report.outputs] == ["float32"] * 2
    assert_exact(q, report, X)


@pytest.mark.parametrize(
    ("compiler", "message"),
    [("no-such-cc", "found none of 'no-such-cc'"), ("false", "did not build")],
)
def test_verify_says_how_to_get_a_compiler(compiler, message, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler)
    q, _ = exported(small(), X, tmp_path, golden=True)
    before = (tmp_path / "net.c").read_text()
    with pytest.raises(qdq.ExportError, match=rf"(?s){message}.*apt install gcc"):
        qdq.export(q, tmp_path / "net.c", verify=X)
    assert (tmp_path / "net.c").read_text() == before


@pytest.mark.parametrize("streaming", [False, True])
def test_verify_names_a_layer_that_is_wrong(streaming, tmp_path, monkeypatch):
    def damaged(node, table=constants.table):
        (found := table(node)).fields["results"].data[:] //= 2
        return found

    monkeypatch.setattr(constants, "table", damaged)
    layers = L.Conv1D(4, 2, padding="causal"), L.Activation("gelu", name="odd"), L.Dense(2)
    x = checks.normal(4, 6, 3)
    with pytest.raises(qdq.ExportError, match="first layer that differs is 'odd'"):
        exported(checks.chain((6, 3), *layers), x, tmp_path, verify=x, streaming=streaming)
    assert list(tmp_path.iterdir()) == []


def test_the_users_own_files_are_not_replaced(tmp_path):
    (tmp_path / "net.h").write_text("int mine;")
    with pytest.raises(qdq.ExportError, match="not an earlier export"):
        exported(small(), X, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["net.h"]


@pytest.mark.filterwarnings("ignore:.*in float")
@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (L.Dense, {"rules": [qdq.Rule("odd", None)]}, r"'odd'.*\n.*Rule\(name, 'w8a16'\)"),
        (L.Dense, {"scheme": "weights-int8"}, "float activations.*target 'micro'"),
        (L.Dense, {"scheme": "dynamic-int8"}, "dynamic ranges"),
        (L.Dense, {"scheme": qdq.Scheme(qdq.QuantSpec(), qdq.QuantSpec())}, "with a zero point"),
        (lambda _, name: L.Lambda(tf.math.lgamma, name=name), {}, "(?s)'odd.*Replace"),
    ],
)
def test_what_it_can_not_run_is_refused_at_once(layer, options, message):
    with pytest.raises(ValueError, match=message):
        qdq.quantize_model(small(layer(3, name="odd")), target="c", **options)


@pytest.mark.filterwarnings("ignore:.*in float")
def test_a_layer_before_a_leading_normalization_gets_a_cure_that_works():
    def network(scaling):
        return checks.chain((9, 9, 1), L.Resizing(4, 4), scaling, L.Conv2D(2, 3))

    with pytest.raises(ValueError, match="replace it with a Rescaling"):
        qdq.quantize_model(network(L.Normalization(None, 1.0, 4.0)), target="c")
    qdq.quantize_model(network(L.Rescaling(0.5, -0.5)), target="c")


def test_advice_names_no_float_layer(tmp_path):
    x = checks.normal(64, 8) * np.float32([1e4] + [1] * 7)
    model = checks.chain((8,), L.Dense(8, kernel_initializer="identity"), L.Dense(1))
    model.layers[1].kernel.assign(np.float32([[0]] + [[1]] * 7))
    with pytest.warns(UserWarning, match="w8a16") as caught:
        checks.quantized(model, x, target="c")
    assert "None" not in str(caught[0].message)


@pytest.mark.slow
def test_a_search_counts_the_bytes_of_flash(tmp_path):
    model, x = checks.chain((64,), L.Dense(256, "relu"), L.Dense(64)), checks.normal(64, 64)
    found = qdq.search_rules(model, x, target="c", max_bytes=34_000, verbose=False)
    q, report = exported(model, x, tmp_path, rules=found)
    assert 20_000 < report.flash_bytes <= 34_000
    assert run_on("host", report, x).outputs[0].shape == q(x).shape
