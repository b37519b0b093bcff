"""`generate`, against the task's own and against the quantized model without a cache."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from checks import reloaded
from decoders import (
    CHAT_MARKERS,
    FAMILIES,
    GROUPED,
    TEXT,
    VOCABULARY,
    byte_pairs,
    logits_of,
    random_ids,
    task_of,
    with_lively_weights,
)
from hub_models import FAMILIES as BACKBONES
from keras_hub import models, samplers

import keras_qdq as qdq
from keras_qdq._decoding.decoder import Decoder

PROMPTS = ["The dog", "A train left the station"]


def padded(ids, lengths):
    return {"token_ids": ids, "padding_mask": np.arange(ids.shape[1]) < np.c_[lengths]}


def assert_greedy_without_cache(q):
    """Each new token is the one that the whole model finds most likely."""
    q.preprocessor = None
    found = q.generate(padded(random_ids(2, 16), [3, 7]), stop_token_ids=None)["token_ids"]
    for ids, length in zip(found, (3, 7), strict=True):
        np.testing.assert_array_equal(ids[:length], random_ids(2, 16)[int(length == 7), :length])
        np.testing.assert_array_equal(ids[length:], logits_of(q, ids).argmax(-1)[length - 1 : -1])


@pytest.mark.parametrize("family", FAMILIES)
def test_with_rounding_off_it_has_the_tasks_text_and_cache(family):
    task = task_of(family)
    q = qdq.quantize_model(task, "dynamic-int4-g32")
    qdq.set_quantization(q, False)
    options = {"max_length": 32, "stop_token_ids": None}
    assert q.generate(PROMPTS, **options) == task.generate(PROMPTS, **options)

    ids, decoder = tf.constant(random_ids(2, 9)), Decoder(q)
    _, cache = decoder.call_with_cache(ids, decoder.empty_cache(2, 12), 0, decoder.all_tables(12))
    cache = np.moveaxis(cache, 2, 0)
    np.testing.assert_allclose(cache, task.call_with_cache(ids, 0 * cache, 0)[2], atol=1e-3)
    qdq.set_quantization(q, True)
    assert_greedy_without_cache(q)


@pytest.mark.parametrize(
    "make",
    [
        lambda: samplers.BeamSampler(3),
        lambda: samplers.ContrastiveSampler(),
        lambda: samplers.TopPSampler(0.9, seed=1, temperature=0.7),
    ],
    ids=["beam", "contrastive", "top_p"],
)
def test_the_samplers_choose_as_for_the_task(make):
    task = task_of("Llama", num_layers=1)
    q = qdq.quantize_model(task, "weights-int8")
    qdq.set_quantization(q, False)
    for model in (task, q):
        model.compile(sampler=make(), jit_compile=False)
    options = {"max_length": 24, "strip_prompt": True}
    assert q.generate(PROMPTS, **options) == task.generate(PROMPTS, **options)


def test_it_stops_as_the_task_does():
    task = task_of("GPT2", num_layers=1)
    task.preprocessor = None
    q, x = qdq.quantize_model(task, "weights-int8"), padded(random_ids(2, 16), [3, 5])
    qdq.set_quantization(q, False)
    stops = task.generate(x, stop_token_ids=None)["token_ids"][:, 8].tolist()
    expected = task.generate(x, stop_token_ids=stops)
    assert not expected["padding_mask"][:, -1].any()
    np.testing.assert_equal(q.generate(x, stop_token_ids=stops), expected)


@pytest.mark.filterwarnings("ignore:`predict` may differ")
def test_calibrated_activations_are_rounded_as_in_predict():
    q = qdq.quantize_model(task_of("GPT2", num_layers=1), "w8a16", target="litert")
    with pytest.raises(ValueError, match="has seen no data"):
        q.generate("The")
    qdq.calibrate(q, TEXT, verbose=False)
    assert_greedy_without_cache(q)


def test_layers_that_a_rule_keeps_in_float_generate_too():
    rules = [qdq.Rule("transformer_layer_0", None), qdq.Rule("position_embedding", None)]
    q = qdq.quantize_model(task_of("GPT2"), "dynamic-int8", rules=rules)
    assert 0.3 < qdq.report(q).quantized_share < 0.7
    assert_greedy_without_cache(q)


def test_it_follows_training_and_survives_saving(tmp_path):
    """This tokenizer's own config leaves out its special tokens."""
    names = dict(zip(("bos_token", "eos_token"), CHAT_MARKERS, strict=True))
    assets = byte_pairs(*CHAT_MARKERS)
    tokenizer = models.Llama3Tokenizer(**assets, **names, misc_special_tokens=set())
    preprocessor = models.Llama3CausalLMPreprocessor(tokenizer, sequence_length=24)
    backbone = models.Llama3Backbone(**GROUPED | {"num_layers": 1})
    task = with_lively_weights(models.Llama3CausalLM(backbone, preprocessor))
    backbone.enable_lora(2)
    q = qdq.quantize_model(task, "dynamic-int4-g32", target="litert")
    before = q.generate("The dog")
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    q.compile(keras.optimizers.Adam(0.1), loss, jit_compile=False)
    q.fit(TEXT, epochs=3, verbose=0)
    assert q.generate("The dog") != before
    q.compile(sampler=samplers.BeamSampler(2))
    loaded = reloaded(q, tmp_path)
    assert (loaded.sampler.num_beams, int(loaded.optimizer.iterations)) == (2, 3)
    assert loaded.generate("The dog") == q.generate("The dog")


class Mixing(models.CausalLM):
    """A language model of the user's own, with one layer between its embedding and its head."""

    def __init__(self, mix):
        ids, mask = (keras.Input((None,), dtype="int32") for _ in range(2))
        y = keras.layers.Dense(VOCABULARY)(mix(keras.layers.Embedding(VOCABULARY, 32)(ids)))
        super().__init__(inputs={"token_ids": ids, "padding_mask": mask}, outputs=y)


def attention(**options):
    return lambda x: x + keras.layers.MultiHeadAttention(2, 12, name="mixer")(x, x, **options)


def test_keras_own_attention_generates():
    task = with_lively_weights(Mixing(attention(use_causal_mask=True)))
    assert_greedy_without_cache(qdq.quantize_model(task, "dynamic-int8"))


@pytest.mark.parametrize(
    "mix",
    [
        attention(),
        lambda x: keras.layers.Conv1D(32, 3, padding="causal", name="mixer")(x),
        lambda x: keras.layers.GRU(32, return_sequences=True, name="mixer")(x),
    ],
    ids=["not_causal", "convolution", "recurrence"],
)
def test_a_layer_that_has_no_cache_is_refused_by_name(mix, tmp_path):
    q = qdq.quantize_model(Mixing(mix), "weights-int8")
    with pytest.raises(ValueError, match="since layer 'mixer"):
        q.generate(padded(random_ids(1, 8), [2]), stop_token_ids=None)
    with pytest.raises(qdq.ExportError, match="since layer 'mixer"):
        qdq.export(q, tmp_path / "m.tflite", context_length=16)


def test_other_models_are_refused_by_name(tmp_path):
    causes = {BACKBONES["t5"](): "its inputs are", task_of("Llama").backbone: "not return logits"}
    for model, cause in causes.items():
        q = qdq.quantize_model(model, "dynamic-int8")
        with pytest.raises(ValueError, match=f"'{model.name}' can't generate.*CausalLM"):
            q.generate("The")
        with pytest.raises(qdq.ExportError, match=f"'{model.name}' can't generate.*{cause}"):
            qdq.export(q, tmp_path / "m.tflite", context_length=16)


def test_more_tokens_than_positions_are_refused():
    q = qdq.quantize_model(task_of("GPT2", num_layers=1), "dynamic-int8")
    with pytest.raises(ValueError, match=r"can't take 300 tokens.*position_embedding"):
        q.generate("The", max_length=300)
