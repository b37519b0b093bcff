"""Which release of LiteRT brought which op version."""

from collections.abc import Iterable

_OLDEST_RELEASE = "1.14.0"
# Of the op versions that we write, those that came later.
_RELEASES = {
    "1.15.0": "DEQUANTIZE:3 HARD_SWISH:1 MUL:3 QUANTIZE:2 SUM:2",
    "2.1.0": "RELU:2",
    "2.2.0": "SELECT_V2:1",
    "2.3.0": """AVERAGE_POOL_2D:3 BATCH_MATMUL:1 BATCH_MATMUL:2 CONCATENATION:3 CONV_2D:4
        DEPTHWISE_CONV_2D:5 DEPTHWISE_CONV_2D:6 FULLY_CONNECTED:7 LEAKY_RELU:2 LOGISTIC:3
        MAX_POOL_2D:3 MAXIMUM:4 MINIMUM:4 MIRROR_PAD:2 MUL:4 PACK:3 SOFTMAX:3 SPLIT:4 SPLIT_V:2
        TANH:3 UNPACK:4""",
    "2.4.0": """ADD:3 BATCH_MATMUL:3 CONV_2D:5 GATHER:4 MEAN:3 PAD:3 PADV2:3
        RESIZE_NEAREST_NEIGHBOR:4 SLICE:4 SUB:5 TRANSPOSE:5""",
    "2.5.0": """BROADCAST_TO:3 DEPTH_TO_SPACE:2 GATHER_ND:3 REDUCE_MAX:3 REDUCE_MIN:3 RELU:3 RELU6:3
        RESIZE_BILINEAR:4 REVERSE_V2:3""",
    "2.7.0": "DEQUANTIZE:5",
    "2.8.0": "CAST:3 TILE:3",
    "2.9.0": "GELU:2",
    "2.11.0": "CONV_2D:7 DEPTHWISE_CONV_2D:7 FULLY_CONNECTED:10",
    "2.12.0": "MIRROR_PAD:3",
    "2.13.0": "TRANSPOSE_CONV:4",
    "2.17.0": "FULLY_CONNECTED:12",
    "2.18.0": "DEQUANTIZE:6",
}


def oldest_runtime(ops: Iterable[tuple[str, int]], at_least: str) -> str:
    """The first release that has all of these ops, at their versions."""
    used = {f"{kind}:{version}" for kind, version in ops}
    needed = [release for release, new in _RELEASES.items() if used.intersection(new.split())]
    releases = [_OLDEST_RELEASE, at_least or _OLDEST_RELEASE, *needed]
    return max(releases, key=lambda release: tuple(map(int, release.split("."))))
