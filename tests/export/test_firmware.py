"""C source for a microcontroller, compiled and read back."""

import subprocess

import keras
import numpy as np
import pytest
import recurrent_cases
import zoo
from keras import layers as L
from target_cases import targeted
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
NAME = 'a "name" ??= \\ *\N{DIVISION SLASH} größe'
# Prints the header's facts, and writes the arrays to files.
PROGRAM = r"""
#include <cstdio>
#include "7 my-net.h"

struct Resolver {
  int AddFullyConnected() { return std::puts("FULLY_CONNECTED") < 0; }
  int AddSoftmax() { return std::puts("SOFTMAX") < 0; }
  int AddEthosU() { return std::puts("ethos-u") < 0; }
};

template <class T>
void Save(const char* name, const T& array) {
  std::FILE* file = std::fopen(name, "wb");
  std::fwrite(array, sizeof array, 1, file);
  std::fclose(file);
}

int main() {
  Resolver resolver;
  std::printf("%s\n%d %d %d\n", MODEL_7_MY_NET_INPUT_0_NAME, MODEL_7_MY_NET_ARENA_BYTES,
              MODEL_7_MY_NET_OP_COUNT, int(uintptr_t(model_7_my_net_data) % 16));
  std::printf("%a %d\n", MODEL_7_MY_NET_INPUT_0_SCALE, MODEL_7_MY_NET_INPUT_0_ZERO_POINT);
  Save("data", model_7_my_net_data);
  Save("inputs", model_7_my_net_golden_input_0);
  Save("outputs", model_7_my_net_golden_output_0);
  return !model_7_my_net_register_ops(resolver);
}
"""


def classifier(target):
    inputs = keras.Input((10,), name=NAME)
    model = zoo.randomize(keras.Model(inputs, L.Dense(5, "softmax")(L.Dense(8, "relu")(inputs))))
    x = zoo.single("dense")[1]
    return targeted(model, x, target), x


@pytest.mark.parametrize(
    ("target", "ops"), [("micro", ["FULLY_CONNECTED", "SOFTMAX"]), ("ethos-u", ["ethos-u"])]
)
def test_the_source_compiles_and_has_the_reports_facts(target, ops, tmp_path):
    q, x = classifier(target)
    report = qdq.export(q, tmp_path / "7 my-net.cc", verify=x)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["7 my-net.cc", "7 my-net.h"]
    (tmp_path / "main.cc").write_text(PROGRAM)
    subprocess.run(["g++", *STRICT, "main.cc", report.path], cwd=tmp_path, check=True)
    subprocess.run(["gcc", *STRICT, "-xc", "-c", report.path], cwd=tmp_path, check=True)
    name, sizes, grid, *registered = subprocess.check_output(
        "./a.out", cwd=tmp_path, text=True
    ).splitlines()
    (port,), (result,) = report.inputs, report.outputs
    assert list(report.ops) == ops
    assert (name, sizes, registered) == (NAME, f"{report.arena_bytes} {len(ops)} 0", ops)
    assert (float.fromhex(grid.split()[0]), int(grid.split()[1])) == (port.scale, port.zero_point)

    inputs, outputs = (
        np.fromfile(tmp_path / n, "int8").reshape(3, -1) for n in ("inputs", "outputs")
    )
    samples = np.rint(x / np.float32(port.scale)) + port.zero_point
    assert not (inputs[:, None] == samples).all(-1).any()
    golden = (np.float32(inputs) - port.zero_point) * np.float32(port.scale)
    assert np.array_equal(outputs, q(golden) / result.scale + result.zero_point)
    assert (tmp_path / "data").stat().st_size == report.size_bytes
    if target == "micro":
        micro = runtime.Interpreter.from_file(tmp_path / "data", arena_size=report.arena_bytes)
        micro.set_input(inputs[:1].copy(), 0)
        micro.invoke()
        assert np.array_equal(micro.get_output(0), outputs[:1])


def test_a_header_of_the_users_own_is_not_replaced(tmp_path):
    q, _ = classifier("micro")
    for _ in range(2):
        qdq.export(q, tmp_path / "net.c")
    subprocess.run(["gcc", *STRICT, "-include", "net.h", "-c", "net.c"], cwd=tmp_path, check=True)
    (tmp_path / "net.h").write_text("int mine;")
    with pytest.raises(qdq.ExportError, match="is not an earlier export"):
        qdq.export(q, tmp_path / "net.c")
    assert (tmp_path / "net.h").read_text() == "int mine;"


# Stands in for an interpreter whose step adds 1 to every byte of the states.
STREAM = r"""
#include <cstdio>
#include "net.h"

struct Tensor { struct { char raw[64]; } data; };
struct Interpreter {
  Tensor inputs[NET_INPUT_COUNT], outputs[NET_OUTPUT_COUNT];
  Tensor* input(int n) { return inputs + n; }
  Tensor* output(int n) { return outputs + n; }
  int Invoke() {
    for (int n = 1; n < NET_INPUT_COUNT; ++n)
      for (int i = 0; i < 64; ++i) outputs[n].data.raw[i] = char(inputs[n].data.raw[i] + 1);
    return 0;
  }
};

int main() {
  Interpreter interpreter = {};
  net_stream stream;
  for (int n = 0; n < 3; ++n) {
    std::printf("%d %d\n", stream.state_0[3], stream.state_1[3]);
    if (n == 0 && !stream.Step(interpreter)) return 1;
    if (n == 1) stream.Reset();
  }
  return memcmp(net_golden_output_2[0], net_golden_input_2[1], NET_STATE_1_BYTES) != 0;
}
"""


@pytest.mark.slow
def test_a_stream_starts_from_the_initial_states_and_keeps_the_next(tmp_path):
    model, x = recurrent_cases.single("lstm")
    q = targeted(model, x, "micro")
    h, c = qdq.export(q, tmp_path / "net.cc", streaming=True, verify=x).states
    (tmp_path / "main.cc").write_text(STREAM)
    subprocess.run(["g++", *STRICT, "main.cc", "net.cc"], cwd=tmp_path, check=True)
    lines = subprocess.check_output("./a.out", cwd=tmp_path, text=True).splitlines()
    assert (h.initial.dtype, c.initial.dtype, c.initial.any()) == ("int8", "int16", False)
    zero = int(h.initial[0, 3])
    assert lines == [f"{zero} 0", f"{zero + 1} 257", f"{zero} 0"]
