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
    # A 16-bit product leaves the NPU, so it waits until 30 dB are at stake.
    most_keys_at_fixed_steps=64,
    most_keys_at_8_bits=64,
    npu="ethos-u55-128",
)
