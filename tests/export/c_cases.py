"""Running exported C as firmware does: through its header, on a board or under the sanitizers."""

import runpy

import keras
import numpy as np
import zoo
from checks import TESTS, chain
from keras import layers as L
from target_cases import targeted

import keras_qdq as qdq

BOARD = TESTS.parent / "examples/board"
run = runpy.run_path(str(BOARD / "emulator.py"))["run"]
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
SANITIZED = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_BUILD_AND_RUN = 'gcc "$@" -o firmware && ./firmware && echo "flash: 0 bytes, RAM: 0 bytes"'
ON_HOST = ["sh", "-c", _BUILD_AND_RUN, "sh", *STRICT, *SANITIZED, f"-I{BOARD}"]
ON_HOST.append(TESTS / "export/host_board.c")


def low_bits(weights, activations=None):
    spec, bits = (
        qdq.QuantSpec(weights, True, per_channel=True, learn_range=True),
        activations or weights,
    )
    return qdq.Scheme(spec, qdq.QuantSpec(bits, symmetric=bits > 8, learn_range=bits < 8))


SCHEMES = {name: name for name in ("int8", "w4a8", "w8a16", "w4a4")} | {"w2a2": low_bits(2)}


def exported(model, x, folder, scheme="int8", rules=(), name="net.c", **options):
    """Few bits ruin an untrained model, and the C is to be exact all the same."""
    q = targeted(model, x, "c", scheme, rules=rules)
    return q, qdq.export(q, folder / name, max_error=np.inf, **options)


def run_on(core, report, x, **options):
    """`core` is one that examples/board/run takes, or "host"."""
    command = ON_HOST if core == "host" else [BOARD / "run", core, *STRICT[:3]]
    return run(report, keras.tree.flatten(x), command=command, **options)


def differences(report, expected, result):
    """Returns how many values of each output differ. It lists only outputs that do."""
    triples = zip(report.outputs, keras.tree.flatten(expected), result.outputs, strict=True)
    counts = {port.name: np.sum(np.ravel(a) != np.ravel(b)) for port, a, b in triples}
    return {name: int(count) for name, count in counts.items() if count}


def assert_exact(q, report, x, cores=("host",), predict=None):
    expected = (predict or q)(x)
    for core in cores:
        assert differences(report, expected, run_on(core, report, x)) == {}, core


def _separable_network(shape, stem, blocks, classes):
    layers = [stem]
    for width, stride in blocks:
        layers += [L.DepthwiseConv2D(3, stride, "same"), L.Conv2D(width, 1)]
    body = chain(shape, *(own for layer in layers for own in (layer, L.ReLU())))
    head = L.AveragePooling2D(body.output_shape[1:3]), L.Flatten(), L.Dense(classes, "softmax")
    return zoo.randomize(chain(shape, *body.layers, *head))


def keyword_network():
    """MLPerf Tiny's DS-CNN, untrained."""
    return _separable_network((49, 10, 1), L.Conv2D(64, (10, 4), 2, "same"), [(64, 1)] * 4, 12)


def wake_word_network():
    """MLPerf Tiny's MobileNet, untrained."""
    blocks = [(16, 1), (32, 2), (32, 1), (64, 2), (64, 1), (128, 2), *[(128, 1)] * 5, (256, 2)]
    return _separable_network((96, 96, 3), L.Conv2D(8, 3, 2, "same"), [*blocks, (256, 1)], 2)
