"""C source for a microcontroller, compiled and read back."""

import re
import subprocess

import keras
import numpy as np
import pytest
import recurrent_cases
import zoo
from checks import TESTS, fake_quants
from export_cases import stack
from keras import layers as L
from target_cases import targeted
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq
from keras_qdq._export.litert.flatbuffer import File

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


def preprocessed(folder, *macros):
    """Returns the arena and the calls in `net.h`, as a compiler for a 32-bit board sees them."""
    for name in ("stdint.h", "string.h", "tensorflow/lite/micro/micro_mutable_op_resolver.h"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    command = ["g++", "-E", "-xc++", "-undef", "-I.", "-DUINTPTR_MAX=0xFFFFFFFFu"]
    command += [*(f"-D{macro}" for macro in macros), "-include", "net.h", "-"]
    text = subprocess.check_output(command, cwd=folder, input="NET_ARENA_BYTES", text=True)
    return int(text.split()[-1]), re.findall(r"resolver\.(\w+\(.*\)) == 0", text)


def test_the_header_suits_the_core_and_the_kernels(tmp_path):
    model, x = stack(
        (24, 8), L.Conv1D(64, 9), L.DepthwiseConv1D(9), L.Flatten(), L.Dense(64, "softmax")
    )
    report = qdq.export(targeted(model, x, "micro", "w4a8"), tmp_path / "net.cc")
    reference, plain, helium = report.board_arena_bytes.values()
    assert len({reference, plain, helium}) == 3
    for macros, size in [
        ([], max(plain, reference)),
        (["CMSIS_NN"], plain),
        (["__ARM_FEATURE_MVE=3"], max(helium, reference)),
        (["__ARM_FEATURE_MVE=3", "CMSIS_NN"], helium),
    ]:
        assert preprocessed(tmp_path, *macros)[0] == size
    assert all(call.endswith("()") for call in preprocessed(tmp_path)[1])
    kernels = re.findall(r"Register_(\w+)", str(preprocessed(tmp_path, "CMSIS_NN")[1]))
    assert kernels == ["CONV_2D_INT4", "DEPTHWISE_CONV_2D_INT8", "SOFTMAX_INT8"]


def test_an_op_of_two_types_gets_the_kernel_for_all_types(tmp_path):
    model, x = stack((6, 4), L.Conv1D(4, 3), L.Conv1D(4, 3, name="wide"))
    qdq.export(targeted(model, x, "micro", rules=[qdq.Rule("wide", "w8a16")]), tmp_path / "net.cc")
    assert "AddConv2D()" in preprocessed(tmp_path, "CMSIS_NN")[1]


@pytest.mark.parametrize(("classes", "is_replaced"), [(8, False), (9, True)])
def test_a_long_16_bit_softmax_gets_the_reference_kernel(classes, is_replaced, tmp_path):
    qdq.export(targeted(*stack((classes,), L.Softmax()), "micro", "w8a16"), tmp_path / "net.cc")
    assert ("AddSoftmax(net_softmax())" in (tmp_path / "net.h").read_text()) == is_replaced


def test_the_model_goes_into_the_section_that_is_named(tmp_path):
    qdq.export(classifier("micro")[0], tmp_path / "net.c")
    for compiler in ("gcc", "g++"):
        command = [compiler, *STRICT, '-DNET_SECTION=".model"', "-c", "net.c"]
        subprocess.run(command, cwd=tmp_path, check=True)
        symbols = subprocess.check_output(["objdump", "-t", "net.o"], cwd=tmp_path, text=True)
        assert re.search(r"\.model\s+\w+ net_data\n", symbols)


@pytest.mark.slow
@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
def test_the_arena_of_each_npu_holds_its_tensors(accelerator, tmp_path):
    model, x = stack((96, 96, 3), L.Conv2D(8, 3, 2), L.Conv2D(8, 3, 2), L.MaxPooling2D(8))
    q = targeted(model, x[:2], "ethos-u")
    report = qdq.export(q, tmp_path / "net.cc", accelerator=accelerator)
    numbers = re.search(r"net_data\[\d+\] = \{(.*?)\}", report.path.read_text(), re.DOTALL)[1]
    file = File.read(bytes(map(int, numbers.split(","))))
    (op,) = file.graph.operators
    weights, scratch, fast = map(file.size_bytes, op.inputs[1:4])
    assert 96 * 96 * 3 < max(scratch, fast) < preprocessed(tmp_path)[0] < max(scratch, fast) + 1024
    cache = 0 if "u55" in accelerator else fast
    assert (report.npu.flash_bytes, report.npu.cache_bytes) == (weights, cache)
    assert f"#define NET_NPU_CACHE_BYTES {cache}\n" in (tmp_path / "net.h").read_text()


# Stands in for TFLite Micro. Each op leaves its golden values, but the one that `broken` names.
MICRO = r"""
#pragma once
#define TF_LITE_REMOVE_VIRTUAL_DELETE
enum { kTfLiteOk };
struct Tensor { struct { void* data; } data; };
inline int broken;
inline uint8_t memory[256];
inline Tensor tensor = {{memory}};
struct Context { Tensor* GetEvalTensor(const Context*, int) const { return &tensor; } };
namespace tflite {
struct MicroOpResolver {};
inline const void* GetModel(const void* data) { return data; }
struct MicroProfilerInterface {
  virtual uint32_t BeginEvent(const char*) = 0;
  virtual void EndEvent(uint32_t) = 0;
};
struct MicroInterpreter {
  MicroInterpreter(const void*, const MicroOpResolver&, uint8_t*, size_t, void*,
                   MicroProfilerInterface* own) : profiler(own) {}
  int AllocateTensors() { return kTfLiteOk; }
  Tensor* input(int) { return &tensor; }
  const Context& context() { return own_context; }
  int Invoke() {
    for (int op = 0; op < NET_LAYER_COUNT; ++op) {
      profiler->BeginEvent("");
      profiler->EndEvent(profiler->BeginEvent("an op inside a loop"));
      const int start = net_layer_starts[op], end = net_layer_starts[op + 1];
      memcpy(memory, net_layer_values + start, end - start);
      memory[end - start - 1] ^= op >= broken;
      profiler->EndEvent(0);
    }
    return kTfLiteOk;
  }
  MicroProfilerInterface* profiler;
  Context own_context;
};
}
"""
LAYER_CHECK = r"""
#include <cstdio>
#include "net.h"

int main() {
  std::FILE* file = std::fopen("values", "wb");
  std::fwrite(net_golden_input_0[0], sizeof net_golden_input_0[0], 1, file);
  std::fwrite(net_layer_values, sizeof net_layer_values, 1, file);
  for (broken = 0; broken <= NET_LAYER_COUNT; ++broken) {
    const char* name = net_layer_check({}, nullptr, 0).FirstWrongLayer();
    std::puts(name ? name : "none");
  }
  return std::fclose(file);
}
"""


def test_the_values_of_each_layer_are_those_of_predict_and_find_a_wrong_one(tmp_path):
    model, x = stack((10,), L.Dense(8, "relu", name="hidden"), L.Dense(5, name="head"))
    report = qdq.export(q := targeted(model, x, "micro"), tmp_path / "net.cc", golden=True)
    (micro := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (micro / "micro_interpreter.h").write_text(MICRO)
    (micro / "micro_profiler_interface.h").touch()
    (tmp_path / "main.cc").write_text(LAYER_CHECK)
    subprocess.run(["g++", *STRICT, "-I.", "main.cc", "net.cc"], cwd=tmp_path, check=True)
    subprocess.run(
        ["gcc", *STRICT, "-xc", "-include", "net.h", "-c", "net.cc"], cwd=tmp_path, check=True
    )
    names = subprocess.check_output("./a.out", cwd=tmp_path, text=True).splitlines()
    assert names == ["hidden: FULLY_CONNECTED", "head: FULLY_CONNECTED", "none"]
    given, *layers = np.split(np.fromfile(tmp_path / "values", "int8"), [10, 18])
    each = keras.Model(q.input, [layer.output for layer in q.layers[-2:]])
    results = each(report.inputs[0].decode(given[None]))
    for codes, y, quantizer in zip(layers, results, fake_quants(q)[1:], strict=True):
        assert np.array_equal(codes, np.rint(y[0] / quantizer.scale) + quantizer.zero_point)


# It answers each golden input with its golden output, with the last bit flipped if it is `broken`.
STAND_IN = r"""
#include "micro_digits.h"
inline int broken;
enum { kTfLiteOk };
struct TfLiteTensor { struct { void* data; } data; size_t bytes; };
namespace tflite {
struct Model;
inline const Model* GetModel(const void* data) { return static_cast<const Model*>(data); }
template <int> struct MicroMutableOpResolver { ADD_EACH_OP };
struct MicroInterpreter {
  template <class Resolver> MicroInterpreter(const Model*, Resolver&, uint8_t* arena, size_t)
      : in{{arena}, MICRO_DIGITS_INPUT_0_SIZE}, out{{scores}, sizeof scores} {}
  int AllocateTensors() { return kTfLiteOk; }
  TfLiteTensor* input(int) { return &in; }
  TfLiteTensor* output(int) { return &out; }
  int Invoke() {
    for (int n = 0; n < MICRO_DIGITS_GOLDEN_COUNT; ++n)
      if (!memcmp(in.data.data, micro_digits_golden_input_0[n], in.bytes))
        memcpy(scores, micro_digits_golden_output_0[n], sizeof scores);
    scores[0] ^= broken;
    return kTfLiteOk;
  }
  int8_t scores[MICRO_DIGITS_OUTPUT_0_SIZE] = {};
  TfLiteTensor in, out;
};
}
"""


def test_the_manuals_self_test_tells_a_right_board_from_a_wrong_one(tmp_path):
    q, x = classifier("micro")
    qdq.export(q, tmp_path / "micro_digits.cc", verify=x)
    page = (TESTS.parent / "docs/microcontrollers.md").read_text()
    (sample,) = re.findall(r"^```cpp\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    ops = "int AddFullyConnected() { return 0; } int AddSoftmax() { return 0; }"
    (tmp_path / "stand_in.h").write_text("#pragma once" + STAND_IN.replace("ADD_EACH_OP", ops))
    (micro := tmp_path / "tensorflow/lite/micro").mkdir(parents=True)
    (micro / "micro_interpreter.h").touch()
    (micro / "micro_mutable_op_resolver.h").write_text('#include "stand_in.h"')
    main = "int main() { return !(SelfTest() && (broken = 1) && !SelfTest()); }"
    (tmp_path / "main.cc").write_text(sample + main)
    subprocess.run(["g++", *STRICT, "-I.", "main.cc", "micro_digits.cc"], cwd=tmp_path, check=True)
    assert subprocess.run("./a.out", cwd=tmp_path).returncode == 0
