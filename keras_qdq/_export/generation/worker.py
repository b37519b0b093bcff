"""A script that generates in a real runtime, for `verification.py`. It imports nothing of ours.

In a process of its own, a runtime's logs and memory stay out of the user's, and so does a crash.
It reads a request as JSON on standard input, and writes the answer as JSON to standard output.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Request = dict[str, Any]
Continuation = dict[str, Any]
"""The most likely `ids` after a prompt, their `log_probabilities`, and the `seconds` that the
prompt and each further token took."""


def greedy(request: Request, prompt: list[int], feed: Callable[[list[int]], Any]) -> Continuation:
    """`feed` takes the next tokens, and returns the logits after the last of them."""
    ids, log_probabilities, seconds = list[int](), [], []
    while len(ids) < token_count(request, prompt):
        started = time.perf_counter()
        logits = feed(ids[-1:] or prompt)
        seconds.append(time.perf_counter() - started)
        logits = np.ravel(logits).astype(np.float64)
        ids.append(int(logits.argmax()))
        log_probabilities.append(float(-np.log(np.exp(logits - logits.max()).sum())))
    per_token = float(np.median(seconds[1:] or seconds))
    return {"ids": ids, "log_probabilities": log_probabilities, "seconds": [seconds[0], per_token]}


def token_count(request: Request, prompt: list[int]) -> int:
    return int(min(request["tokens"], request["context_length"] - len(prompt)))


def in_litert(request: Request) -> dict[str, Any]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter, length = Interpreter(request["path"], num_threads=1), request["context_length"]
    runners = {
        name: interpreter.get_signature_runner(name) for name in interpreter.get_signature_list()
    }
    decode = runners.pop("decode")
    prefills = sorted((int(name.removeprefix("prefill_")), run) for name, run in runners.items())

    def continuation(prompt: list[int]) -> Continuation:
        details = decode.get_input_details().items()
        cache = {name: np.zeros(x["shape"], x["dtype"]) for name, x in details if "cache" in name}
        fed: list[int] = []

        def call(run: Any, size: int, ids: list[int]) -> Any:
            tokens, positions = np.zeros((2, size), np.int32)
            tokens[: len(ids)], positions[: len(ids)] = ids, len(fed) + np.arange(len(ids))
            mask = np.where(np.arange(length) <= positions[:, None], 0, -np.inf).astype(np.float32)
            cache.update(
                run(tokens=tokens[None], input_pos=positions, mask=mask[None, None], **cache)
            )
            fed.extend(ids)
            return cache.pop("logits", None)

        def feed(ids: list[int]) -> Any:
            while len(ids) > 1:
                size, run = next((own for own in prefills if own[0] >= len(ids) - 1), prefills[-1])
                count = min(size, len(ids) - 1)
                call(run, size, ids[:count])
                ids = ids[count:]
            return call(decode, 1, ids)

        return greedy(request, prompt, feed)

    return {"continuations": list(map(continuation, request["prompts"]))}


def try_chat(engine: Any, text: str, context_length: int) -> str:
    """Returns the prompt for a user's first message, or "" if LiteRT-LM fails in two turns."""
    try:
        with engine.create_conversation(max_output_tokens=1) as chat:
            first = str(chat.render_message_to_string(text))
            if 2 * len(engine.tokenize(first)) + 16 < context_length:  # Else two turns don't fit.
                chat.send_message(text)
                chat.send_message(text)
    except RuntimeError:
        return ""
    return first


def in_litert_lm(request: Request) -> dict[str, Any]:
    """The bundle shows that it loads, tokenizes and chats. Its numbered copy gives the ids."""
    import litert_lm

    def engine_for(path: str) -> Any:
        backend = litert_lm.Backend.CPU(thread_count=1)
        return litert_lm.Engine(path, backend, cache_dir=":nocache", enable_benchmark=True)

    with engine_for(request["path"]) as engine:
        start = [] if engine.bos_token_id is None else [engine.bos_token_id]
        answer: Any = {"tokenized": [start + engine.tokenize(text) for text in request["texts"]]}
        if request["chats"]:
            answer["chat"] = try_chat(engine, request["texts"][0], request["context_length"])
    if not request["numbered_path"]:
        return answer

    def continuation(prompt: list[int]) -> Continuation:
        options = {
            "apply_prompt_template": False,
            "max_output_tokens": token_count(request, prompt),
        }
        words = [" ".join(f"{id};" for id in prompt)]
        with engine.create_session(sampler_config=litert_lm.SamplerConfig(1), **options) as session:
            session.run_prefill(words)
            (text,), timing = session.run_decode().texts, session.get_benchmark_info()
        with engine.create_session(**options) as session:
            session.run_prefill(words)
            (scores,) = session.run_text_scoring([text.replace(";", "; ")], True).token_scores
        seconds = [
            len(prompt) / timing.last_prefill_tokens_per_second,
            1 / timing.last_decode_tokens_per_second,
        ]
        ids = [int(word) for word in text.replace(";", " ").split()]
        return {"ids": ids, "log_probabilities": scores, "seconds": seconds}

    with engine_for(request["numbered_path"]) as engine:
        return answer | {"continuations": list(map(continuation, request["prompts"]))}


def in_onnxruntime_genai(request: Request) -> dict[str, Any]:
    import onnxruntime_genai as genai

    config, one_thread = genai.Config(request["path"]), {"intra_op_num_threads": 1}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": one_thread}}}))
    model, answer = genai.Model(config), dict[str, Any]()
    settings = json.loads(Path(request["path"], "genai_config.json").read_text())
    padding_id = settings["model"]["pad_token_id"]
    if request["texts"]:
        tokenizer = genai.Tokenizer(model)
        start = request["start_ids"]  # This runtime adds none unless it is told to.
        answer["tokenized"] = [start + tokenizer.encode(text).tolist() for text in request["texts"]]
    if request["chats"]:
        messages = json.dumps([{"role": "user", "content": request["texts"][0]}])
        answer["chat"] = tokenizer.apply_chat_template(messages, add_generation_prompt=True)

    def continuation(prompt: list[int]) -> Continuation:
        generator = genai.Generator(model, genai.GeneratorParams(model))

        def feed(ids: list[int]) -> Any:
            # The runtime would take its padding token at the end of several tokens for padding.
            parts = (ids[:-1], ids[-1:]) if ids[-1] == padding_id else (ids,)
            for part in filter(None, parts):
                generator.append_tokens(np.array(part, np.int32))
            return generator.get_logits()

        return greedy(request, prompt, feed)

    return answer | {"continuations": list(map(continuation, request["prompts"]))}


RUNTIMES = {
    "LiteRT": in_litert,
    "LiteRT-LM": in_litert_lm,
    "onnxruntime-genai": in_onnxruntime_genai,
}

if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        asked = json.load(sys.stdin)
        json.dump(RUNTIMES[asked["runtime"]](asked), answers)
