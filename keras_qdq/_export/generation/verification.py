"""Generating in the real runtime, and comparing each token with the quantized model."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_qdq._diagnosis import verdict
from keras_qdq._export.against_float import check_diagnosis, check_last_measurement
from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.prompts import Prompt
from keras_qdq._export.generation.text import TextFormat
from keras_qdq._export.result import ConversionError, ExportError, Generation
from keras_qdq._running import untraced
from keras_qdq.layers._hook import DEVICE, UNROUNDED

_NEW_TOKENS = 32
_NOISE_FACTOR, _FLOAT_ERROR = 3.0, 1e-3
"""The runtime and the model are two roundings of the same activations, so they differ by about
1.4 times the noise of one. The limit is twice that, plus the error of float sums."""


@dataclasses.dataclass(frozen=True)
class Check:
    program: DecoderProgram
    text: TextFormat | None
    prompts: list[Prompt]
    """Without any, the runtime only loads the file and takes a step."""
    runtime: str

    def run(
        self, path: Path, numbered_path: Path | None, max_error: float | None
    ) -> dict[str, Any]:
        """Returns fields of an `ExportReport`, or raises if the runtime or the model is off."""
        program, text = self.program, self.text
        answer = self._ask_runtime(path, numbered_path)
        origin, stop_ids = (text.chat_origin, text.stop_ids) if text else (None, [])
        generation = Generation(program.context_length, program.cache_bytes, stop_ids, origin)
        if not self.prompts:
            error = check_last_measurement(program.original, max_error)
            return {"generation": generation, "float_error": error}
        results = answer["continuations"]
        batch = _padded(
            [own.ids + new["ids"] for own, new in zip(self.prompts, results, strict=True)]
        )
        diagnosis = verdict.examine(program.original, [self._as_inputs(batch)])
        check_diagnosis(diagnosis, max_error, "the prompts in `verify` and their continuations")
        agreement, error, limit = self._compare(batch, results)
        if not error <= limit:
            raise ExportError(
                f"{self.runtime} gives other probabilities than model {program.model.name!r}: the "
                f"logarithms are {error:.3g} apart, and rounding explains {limit:.3g}. Export "
                "without `context_length` and with data as `verify`, which names the layer."
            )
        prefill, decode = np.transpose([result["seconds"] for result in results])
        generation = dataclasses.replace(
            generation,
            token_ids=[result["ids"] for result in results],
            texts=[text.decode(_before(stop_ids, r["ids"])) for r in results] if text else [],
            log_probability_error=error,
            log_probability_limit=limit,
            prefill_tokens_per_second=sum(len(p.ids) for p in self.prompts) / float(prefill.sum()),
            decode_tokens_per_second=float(1 / np.median(decode)),
        )
        facts = {"generation": generation, "samples": len(results), "top1_agreement": agreement}
        return facts | {"float_error": diagnosis.error}

    def _ask_runtime(self, path: Path, numbered_path: Path | None) -> dict[str, Any]:
        text = self.text if self.runtime != "LiteRT" else None  # A .tflite file takes only ids.
        texts = [text.sample(), *(own.text for own in self.prompts if own.text)] if text else []
        request = {
            "runtime": self.runtime,
            "path": str(path),
            "numbered_path": numbered_path and str(numbered_path),
            "context_length": self.program.context_length,
            "prompts": [prompt.ids for prompt in self.prompts] or [[0]],
            "tokens": _NEW_TOKENS if self.prompts else 1,
            "texts": texts,
            "start_ids": text.encode("") if text else [],
            "chats": bool(text and text.chat_template),
        }
        command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
        done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "rror" in line]
            cause = errors[-1] if errors else f"it ended with the status {done.returncode}"
            subject = f"Model {self.program.model.name!r} does not run in {self.runtime}"
            cure = "Check that there is enough free memory, and that any `chat_template` is valid."
            raise ConversionError(f"{subject}: {cause}.", cure)
        answer: dict[str, Any] = json.loads(done.stdout)
        for sample, ids in zip(texts, answer.get("tokenized", []), strict=True):
            if text and ids != (expected := text.encode(sample)):
                raise ExportError(
                    f"{self.runtime} tokenizes {sample!r} as {ids}, and the model's preprocessor "
                    f"as {expected}. Export to a .tflite file, and tokenize in the application."
                )
        if "chat" in answer and texts[0] not in answer["chat"]:
            raise ExportError(
                f"{self.runtime} can't hold a chat with this `chat_template`. It must be valid "
                "Jinja that writes each of the `messages`, and for LiteRT-LM a new turn must not "
                "change the text of earlier ones. Leave it out for the vocabulary's plain format."
            )
        return answer

    def _as_inputs(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {name: batch[name].astype(x.dtype) for name, x in self.program.model.input.items()}

    def _compare(self, batch: dict[str, np.ndarray], results: list[Any]) -> tuple[float, ...]:
        """The model gets the runtime's tokens, so that one close decision changes no later one.

        Returns the share of tokens that it would have chosen too, the RMS difference of their
        log-probabilities, and the limit for that.
        """
        agreements, errors, noises = [], [], []
        for n, (prompt, result) in enumerate(zip(self.prompts, results, strict=True)):
            ids, start = result["ids"], len(prompt.ids) - 1
            inputs = self._as_inputs(
                {k: x[n : n + 1, : start + len(ids)] for k, x in batch.items()}
            )
            logits = (untraced(self.program.model, hook)(inputs) for hook in (DEVICE, UNROUNDED))
            rounded, unrounded = (np.asarray(keras.ops.log_softmax(y[0, start:])) for y in logits)
            agreements += list(rounded.argmax(axis=1) == ids)
            errors += list(rounded[range(len(ids)), ids] - result["log_probabilities"])
            noises += list((np.exp(rounded) * (rounded - unrounded) ** 2).sum(axis=1))
        limit = _NOISE_FACTOR * np.sqrt(np.mean(noises)) + _FLOAT_ERROR
        return float(np.mean(agreements)), float(np.sqrt(np.mean(np.square(errors)))), float(limit)


def _padded(sequences: list[list[int]]) -> dict[str, np.ndarray]:
    lengths = np.array([len(ids) for ids in sequences])
    is_real = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.zeros(is_real.shape, np.int32)
    tokens[is_real] = np.concatenate(sequences)
    return {"token_ids": tokens, "padding_mask": is_real}


def _before(stop_ids: list[int], ids: list[int]) -> list[int]:
    return ids[: next((n for n, id in enumerate(ids) if id in stop_ids), len(ids))]
