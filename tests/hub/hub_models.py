"""Tiny keras-hub models, as their classes build them."""

import keras
import numpy as np
from keras_hub import models

VOCABULARY = 96
_TEXT = {"vocabulary_size": VOCABULARY, "num_layers": 1, "hidden_dim": 32, "intermediate_dim": 64}
_GROUPED = {**_TEXT, "num_query_heads": 4, "num_key_value_heads": 2}
_IMAGE = {"image_shape": (8, 8, 3), "num_layers": 1, "num_heads": 2, "hidden_dim": 32}

FAMILIES = {
    "bert": lambda: models.BertBackbone(**_TEXT, num_heads=2, max_sequence_length=32),
    "gpt2": lambda: models.GPT2CausalLM(
        models.GPT2Backbone(**_TEXT, num_heads=2, max_sequence_length=32)
    ),
    "llama": lambda: models.LlamaCausalLM(models.LlamaBackbone(**_GROUPED)),
    "gemma": lambda: models.GemmaCausalLM(
        backbone=models.GemmaBackbone(
            **_GROUPED,
            head_dim=8,
            attention_logit_soft_cap=50,
            final_logit_soft_cap=30,
            use_sliding_window_attention=True,
            sliding_window_size=4,
        )
    ),
    "qwen": lambda: models.QwenCausalLM(models.QwenBackbone(**_GROUPED)),
    "mistral": lambda: models.MistralCausalLM(models.MistralBackbone(**_GROUPED, sliding_window=4)),
    "t5": lambda: models.T5Backbone(**_TEXT, num_heads=2),
    "whisper": lambda: models.WhisperBackbone(
        **_TEXT,
        num_heads=2,
        num_mels=8,
        max_encoder_sequence_length=32,
        max_decoder_sequence_length=32,
    ),
    "vit": lambda: models.ViTBackbone(**_IMAGE, patch_size=(4, 4), mlp_dim=64),
    "dinov2": lambda: models.DINOV2Backbone(
        **_IMAGE,
        patch_size=4,
        intermediate_dim=64,
        num_register_tokens=1,
        position_embedding_shape=(8, 8),
    ),
}


def sample(model, length, count=4):
    """Each sequence ends in padding. An encoder's are longer than a decoder's."""
    rng = np.random.default_rng(length)

    def fill(x):
        free = length + 2 * ("encoder" in x.name)
        shape = (count, *(size or free for size in x.shape[1:]))
        if "mask" in x.name:
            return (np.arange(shape[1]) < rng.integers(3, shape[1], (count, 1))).astype(x.dtype)
        if "int" in x.dtype:
            return rng.integers(2 if "segment" in x.name else VOCABULARY, size=shape, dtype=x.dtype)
        return rng.normal(size=shape).astype(x.dtype)

    return keras.tree.map_structure(fill, model.input)


def at_fixed_length(model, data):
    def fixed(x, array):
        return keras.Input(array.shape[1:], dtype=x.dtype, name=x.name)

    inputs = keras.tree.map_structure(fixed, model.input, data)
    return keras.Model(inputs, model(inputs))
