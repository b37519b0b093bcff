"""Models for the targets, and a comparison with each runtime that uses none of our code."""

import keras
import numpy as np
import onnx
import onnxruntime
import zoo
from ai_edge_litert.interpreter import Interpreter
from checks import fake_quants
from keras import layers as L
from keras import ops
from tflite_micro.python.tflite_micro import runtime

import keras_qdq as qdq


def file_for(target, folder):
    return folder / ("model.onnx" if target.startswith(("onnx", "tensorrt")) else "model.tflite")


def targeted(model, x, target, scheme="int8", **kwargs):
    """With ranges from one training pass, which is quicker than `calibrate`."""
    q = qdq.quantize_model(model, scheme, target=target, **kwargs)
    q(x, training=True)
    return q


def run_file(report, inputs, run=None):
    """The file's outputs as floats, from its runtime on this machine or else from `run`."""
    if report.path.suffix == ".onnx" and not run:
        onnx.checker.check_model(report.path, full_check=True)
        names = [port.name for port in report.inputs]
        session = onnxruntime.InferenceSession(report.path)
        return session.run(None, dict(zip(names, inputs, strict=True)))

    def encode(x, port):
        if port.scale is None:
            return x
        limits = np.iinfo(port.dtype)
        codes = np.rint(x / np.float32(port.scale)) + port.zero_point
        return np.clip(codes, limits.min, limits.max).astype(port.dtype)

    def decode(y, port):
        return (np.float32(y) - port.zero_point) * np.float32(port.scale) if port.scale else y

    run = run or (_run_micro if report.arena_bytes else _run_litert)
    outputs = run(report, list(map(encode, inputs, report.inputs)))
    return list(map(decode, outputs, report.outputs))


def _run_litert(report, inputs):
    run = Interpreter(str(report.path)).get_signature_runner()
    outputs = run(**{port.name: x for port, x in zip(report.inputs, inputs, strict=True)})
    return [outputs[port.name] for port in report.outputs]


def _run_micro(report, inputs):
    """In an arena of the size that the report gives."""
    micro, runs = runtime.Interpreter.from_file(report.path, arena_size=report.arena_bytes), []
    for sample in zip(*inputs, strict=True):
        for number, x in enumerate(sample):
            micro.set_input(x[None].copy(), number)
        micro.invoke()
        runs.append([micro.get_output(number) for number in range(len(report.outputs))])
    return list(map(np.concatenate, zip(*runs, strict=True)))


def differences(q, report, x, predict=None, run=None):
    """How many values of each output differ from `predict`. It lists only outputs that do."""
    ours = keras.tree.flatten((predict or q.predict_on_batch)(x))
    theirs = run_file(report, keras.tree.flatten(x), run)
    triples = zip(report.outputs, ours, theirs, strict=True)
    return {port.name: int(n) for port, a, b in triples if (n := np.sum(a != b.reshape(a.shape)))}


def assert_exact(q, x, target, folder, predict=None, **options):
    report = qdq.export(q, file_for(target, folder), **options)
    assert differences(q, report, x, predict) == {}
    return report


def kernels(skipped=()):
    """One output for each integer kernel. Each reads the inputs, so no fault hides another."""
    a, b = (keras.Input((12, 12, 8), name=name) for name in "ab")
    gate = keras.Input((1, 1, 8), name="gate")
    rows, columns = ops.reshape(a, (-1, 24, 48)), ops.reshape(b, (-1, 48, 24))
    makers = {
        "conv": lambda: L.Conv2D(7, 3, padding="same")(a),
        "conv_relu6": lambda: L.Conv2D(8, 1, activation="relu6")(a),
        "conv_groups": lambda: L.Conv2D(6, 3, groups=2)(a),
        "depthwise": lambda: L.DepthwiseConv2D(3, 2, "same", depth_multiplier=2)(a),
        "transposed": lambda: L.Conv2DTranspose(5, 3, 2, "same", activation="relu")(a),
        "dense": lambda: L.Dense(9)(a),
        "dense_odd": lambda: L.Dense(9)(L.Cropping2D(1)(a)[..., :7]),
        "batch_norm": lambda: L.BatchNormalization()(a),
        "add": lambda: a + b,
        "add_relu": lambda: L.ReLU()(b + a),
        "add_gate": lambda: a + gate,
        "subtract": lambda: a - b,
        "multiply": lambda: a * b,
        "multiply_gate": lambda: a * gate,
        "matmul": lambda: ops.matmul(rows, columns),
        "global_mean": lambda: L.GlobalAveragePooling2D()(a),
        "mean": lambda: ops.mean(L.Cropping2D(((0, 5), (0, 0)))(a), axis=1),
        "mean_last": lambda: ops.mean(a, axis=-1, keepdims=True),
        "sum": lambda: ops.sum(b, axis=2),
        "average": lambda: L.AveragePooling2D(2)(a),
        "average_same": lambda: L.AveragePooling2D(3, 2, "same")(b),
        "bilinear": lambda: L.UpSampling2D(interpolation="bilinear")(a),
        "bilinear_odd": lambda: L.Resizing(17, 7)(b),
        "nearest_odd": lambda: L.Resizing(17, 7, "nearest")(b),
        "softmax_long": lambda: L.Softmax()(ops.reshape(b, (-1, 2, 576))),
        "requantize": lambda: L.Concatenate()([a, ops.sigmoid(b)]),
        "steep_leak": lambda: L.LeakyReLU(1.7)(b),
        **{name: lambda name=name: L.Activation(name)(a) for name in zoo.ACTIVATIONS},
    }
    outputs = {name: make() for name, make in makers.items() if name not in skipped}
    return zoo.randomize(keras.Model([a, b, gate], outputs))


def at_random_scales(q, seed, samples=8):
    """Gives `q` other ranges, and returns inputs that they suit more or less."""
    rng = np.random.default_rng(seed)
    x = [
        np.float32(rng.normal(rng.normal(0, 0.5), 1, (samples, *port.shape[1:])) * spread)
        for port, spread in zip(q.inputs, 2 ** rng.uniform(-4, 3, len(q.inputs)), strict=True)
    ]
    quantizers = [quantizer for quantizer in fake_quants(q) if quantizer.sharing.observes]
    for quantizer in quantizers:
        quantizer.bounds.assign(np.zeros(2))
    q(x, training=True)
    for quantizer in quantizers:
        quantizer.bounds.assign(quantizer.bounds * np.float32(2 ** rng.uniform(-1, 0.5, 2)))
    return x


def _with_ranges(target, merge, *ranges):
    """Returns a model of one op on two inputs, with these ranges, and each pair of their codes."""
    inputs = [keras.Input((255,)) for _ in range(2)]
    model = keras.Model(inputs, merge(*inputs))
    q = targeted(model, [np.ones((1, 255), "float32")] * 2, target)
    for quantizer, bounds in zip(fake_quants(q), ranges, strict=True):
        quantizer.bounds.assign(bounds)
    x = np.meshgrid(*(np.linspace(*bounds, 255, dtype="float32") for bounds in ranges[:2]))
    return target, q, list(x)


def _narrow_sum():
    return *_with_ranges("litert", ops.add, (-1, 1), (-1, 1.3), (-0.001, 0.002)), "SUB"


def _coarser_grid():
    """The steps of the tanh are 1/128, and those of the result a little over 2."""
    inputs, x = [keras.Input((255,)) for _ in range(2)], np.linspace(-3, 3, 255, dtype="float32")
    model = keras.Model(inputs, ops.concatenate([ops.tanh(inputs[0]), inputs[1]], -1))
    data = [np.repeat(x[:, None], 255, 1), np.float32(np.eye(255) * 510.3 - 255.15)]
    return "litert", targeted(model, data, "litert"), data, "GATHER"


def _tipped_product():
    """For these ranges, fusing the product with the sum of the zero point changes a result."""
    return *_with_ranges("onnxruntime", ops.multiply, (-1, 1), (-1, 1.81327), (-1.1, 1.4)), "Round"


# Each returns a target, a model, its inputs, and an op that only the safe form has.
AT_EXTREME_SCALES = {"sum": _narrow_sum, "grid": _coarser_grid, "product": _tipped_product}


def scales_in(path):
    if path.suffix == ".onnx":
        graph = onnx.load(path).graph
        constants = {c.name: onnx.numpy_helper.to_array(c) for c in graph.initializer}
        names = [name for node in graph.node for name in node.input]  # Equal scales are shared.
        scales = [constants[name] for name in names if name.endswith("/scale")]
    else:
        tensors = Interpreter(str(path)).get_tensor_details()
        scales = [tensor["quantization_parameters"]["scales"] for tensor in tensors]
    return np.concatenate(list(map(np.ravel, scales)))
