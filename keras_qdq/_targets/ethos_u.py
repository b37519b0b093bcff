"""Arm's Ethos-U: Vela compiles a file for TFLite Micro, and leaves to Micro what the NPU lacks."""

import dataclasses

from keras_qdq._targets import micro

LARGEST_STAIRCASE = 2**16
"""The most bytes of SRAM to spend on keeping a function's table on the NPU."""

TARGET = dataclasses.replace(
    micro.TARGET,
    name="ethos-u",
    runtime="Ethos-U",
    packed_products=(),  # Vela takes no int4, and compresses weights by itself.
    has_loops=False,  # Vela fails on the bool that a loop's condition returns.
    npu="ethos-u55-128",
)
