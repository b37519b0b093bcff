"""Tiny language tasks with tokenizers, and the runtimes' own calls for feeding them tokens."""

import functools
import io
import json

import keras
import numpy as np
import onnxruntime_genai as genai
import sentencepiece
import tokenizers
from ai_edge_litert.interpreter import Interpreter
from keras_hub import models

VOCABULARY = 320
TEXT = [
    "The quick brown fox jumps over the lazy dog, and the dog sleeps on.",
    "A train left the station ten minutes late in March 2024!",
    "Rivers freeze in winter; boats wait for the spring.",
]
CHAT_MARKERS = ["<|im_start|>", "<|im_end|>"]
SIZES = {"vocabulary_size": VOCABULARY, "num_layers": 2, "hidden_dim": 64, "intermediate_dim": 96}
GROUPED = {**SIZES, "num_query_heads": 4, "num_key_value_heads": 2}


@functools.cache
def byte_pairs(*special):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(TEXT, VOCABULARY, 1, False, list(special))
    model = json.loads(tokenizer.to_str())["model"]
    return {"vocabulary": model["vocab"], "merges": [" ".join(pair) for pair in model["merges"]]}


@functools.cache
def pieces(kind, *symbols):
    options = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3, "minloglevel": 2}
    if symbols:  # As Gemma has it.
        options |= {"bos_piece": "<bos>", "eos_piece": "<eos>", "add_dummy_prefix": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=(proto := io.BytesIO()),
        model_type=kind,
        vocab_size=VOCABULARY,
        hard_vocab_limit=False,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        user_defined_symbols=list(symbols),
        **options,
    )
    return proto.getvalue()


GEMMA = {"attention_logit_soft_cap": 2, "final_logit_soft_cap": 30, "head_dim": 16}
GEMMA |= {"use_sliding_window_attention": True, "sliding_window_size": 6}
_FAMILIES = {
    "GPT2": (
        {**SIZES, "num_heads": 2, "max_sequence_length": 256},
        lambda: byte_pairs("!", "<|endoftext|>"),
    ),
    "Llama": (GROUPED, lambda: {"proto": pieces("bpe")}),
    "Gemma": (
        GROUPED | GEMMA,
        lambda: {"proto": pieces("bpe", "<start_of_turn>", "<end_of_turn>")},
    ),
    "Qwen": (GROUPED, lambda: byte_pairs("<|endoftext|>", *CHAT_MARKERS)),
    "Mistral": ({**GROUPED, "sliding_window": 5}, lambda: {"proto": pieces("bpe")}),
}
FAMILIES = list(_FAMILIES)


def task_of(family, tokenizer=None, **changes):
    """Its weights are large enough for each token and each position to matter."""
    sizes, assets = _FAMILIES[family]
    tokenizer = tokenizer or getattr(models, f"{family}Tokenizer")(**assets())
    preprocessor = getattr(models, f"{family}CausalLMPreprocessor")(tokenizer, sequence_length=32)
    backbone = getattr(models, f"{family}Backbone")(**sizes | changes)
    task = getattr(models, f"{family}CausalLM")(backbone=backbone, preprocessor=preprocessor)
    return with_lively_weights(task)


def with_lively_weights(task):
    rng = np.random.default_rng(0)
    for weight in task.weights:
        is_gain = np.all(np.equal(weight, 1))
        weight.assign(is_gain + rng.normal(0, 0.2, weight.shape))
    task.compile(sampler="greedy", jit_compile=False)
    return task


def random_ids(*shape):
    return np.random.default_rng(1).integers(4, VOCABULARY, shape, np.int32)


def logits_of(model, ids):
    """From the whole sequence at once, with no cache."""
    return np.asarray(model({"token_ids": ids[None], "padding_mask": np.ones_like(ids[None])}))[0]


def divergence(expected, found):
    """The mean Kullback-Leibler divergence between two sets of next-token distributions."""
    p, q = (np.asarray(keras.ops.log_softmax(np.float64(x))) for x in (expected, found))
    return float((np.exp(p) * (p - q)).sum(-1).mean())


def in_litert(path, ids, parts):
    """Prefills `parts`, which are counts of tokens. Returns the logits of each token after them."""
    interpreter = Interpreter(str(path))
    prefill, decode = map(interpreter.get_signature_runner, ("prefill_32", "decode"))
    inputs = decode.get_input_details()
    state = {name: np.zeros(x["shape"], x["dtype"]) for name, x in inputs.items()}
    start, logits, steps = 0, [], [(prefill, 32, count) for count in parts]
    for run, width, count in steps + [(decode, 1, 1)] * (len(ids) - sum(parts)):
        tokens, positions = np.zeros((2, width), np.int32)
        tokens[:count], positions[:count] = ids[start : start + count], range(start, start + count)
        mask = np.full((width, inputs["mask"]["shape"][-1]), -np.inf, np.float32)
        mask[:count][np.arange(mask.shape[1]) <= positions[:count, None]] = 0
        state |= {"tokens": tokens[None], "input_pos": positions, "mask": mask[None, None]}
        state |= run(**state)
        logits += list(state.pop("logits", [[]])[0])
        start += count
    return np.array(logits)


def in_genai(path, ids, parts):
    model = genai.Model(str(path))
    generator = genai.Generator(model, genai.GeneratorParams(model))
    *prompt, rest = np.split(ids, np.cumsum(parts))
    for part in prompt:
        generator.append_tokens(part)
    logits = []
    for token in rest:
        generator.append_tokens([token])
        logits.append(generator.get_logits()[0, 0].copy())
    return np.array(logits)
