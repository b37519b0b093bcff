"""Arm's Ethos-U NPU. Vela compiles a TFLite Micro file, and Micro runs the ops the NPU lacks."""

import dataclasses

from keras_qdq._targets import micro
from keras_qdq._targets.ethos_u import rules

TARGET = dataclasses.replace(
    micro.TARGET,
    name="ethos-u",
    runtime="Ethos-U",
    early_rules=(rules.unroll, rules.select_by_products),
    rules=(rules.table_as_staircase, rules.stride_into_channels, *micro.TARGET.rules),
    finish=rules.with_ports,
    packed_products=(),  # Vela takes no int4, and compresses weights by itself.
    # A 16-bit product can't run on the NPU, so 8 bits are kept down to 30 dB of signal to noise.
    most_keys_at_fixed_steps=64,
    most_keys_at_8_bits=64,
    npu="ethos-u55-128",
)
