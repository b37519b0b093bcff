"""What a runtime needs beside the model: the tokenizer, the stop tokens and the chat template."""

import dataclasses
import itertools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_qdq._export.generation.sentencepiece import as_tokenizer_json
from keras_qdq._export.result import ExportError
from keras_qdq._internals import keras_hub_api

_TOKENIZER, _TOKENIZER_CONFIG, _WRITER = "tokenizer.json", "tokenizer_config.json", "keras_qdq"


class _TurnMarkers(NamedTuple):
    """A chat format, in which a turn is `opening + role + separator + text + closing + gap`."""

    opening: str
    separator: str
    closing: str
    gap: str = "\n"
    assistant: str = "assistant"
    system: str = "system"

    def template(self) -> str:
        """Returns the format as a Jinja template."""
        opening, separator, closing, gap, assistant, system = map(json.dumps, self)
        return (
            "{%- for message in messages -%}"
            "{%- set role = message['role'] -%}"
            f"{{%- if role == 'system' %}}{{% set role = {system} %}}{{% endif -%}}"
            "{%- if role in ['assistant', 'model'] %}"
            f"{{% set role = {assistant} %}}{{% endif -%}}"
            f"{{{{ {opening} + role + {separator} }}}}"
            "{{ message['content'] }}"
            f"{{{{ {closing} + {gap} }}}}"
            "{%- endfor -%}"
            "{%- if add_generation_prompt -%}"
            f"{{{{ {opening} + {assistant} + {separator} }}}}"
            "{%- endif -%}"
        )


_CHAT_FORMATS = {
    "ChatML": _TurnMarkers("<|im_start|>", "\n", "<|im_end|>"),
    "Gemma": _TurnMarkers(
        "<start_of_turn>", "\n", "<end_of_turn>", assistant="model", system="user"
    ),
    "Llama 3": _TurnMarkers("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", gap=""),
}
"""keras-hub keeps no chat template. A vocabulary that has a format's markers was made for it."""


@dataclasses.dataclass(frozen=True)
class TextFormat:
    tokenizer: Any
    start_id: int | None
    """The token that the preprocessor puts before each prompt."""
    stop_ids: list[int]
    chat_template: str | None
    chat_origin: str | None
    """Where the template comes from, for the report."""

    @property
    def sentencepiece_model(self) -> bytes | None:
        return getattr(self.tokenizer, "proto", None)

    def token(self, id: int) -> str:
        return str(self.tokenizer.id_to_token(id))

    def encode(self, prompt: str) -> list[int]:
        start = [] if self.start_id is None else [self.start_id]
        return start + [int(id) for id in self.tokenizer([prompt])[0]]

    def decode(self, ids: list[int]) -> str:
        known = [id for id in ids if id < self.tokenizer.vocabulary_size()]
        text = self.tokenizer.detokenize([known])[0] if known else ""
        return text if isinstance(text, str) else bytes(np.asarray(text).item()).decode()

    def sample(self) -> str:
        """Returns a few of the vocabulary's own words, on which to try a runtime's tokenizer."""
        texts = (self.decode([id]).strip() for id in range(self.tokenizer.vocabulary_size()))
        words = (text for text in texts if text.isascii() and text.isalpha() and len(text) > 1)
        return " ".join(itertools.islice(words, 8)) or "a"

    def tokenizer_json(self) -> str:
        if self.sentencepiece_model:
            return json.dumps(as_tokenizer_json(self.sentencepiece_model))
        content = json.loads(keras_hub_api.byte_pair_json(self.tokenizer))
        content["added_tokens"].sort(key=lambda token: token["id"])
        return json.dumps(content)

    def write_hugging_face_files(self, folder: Path) -> None:
        content = self.tokenizer_json()
        kinds = {"Unigram": "T5Tokenizer", "BPE": "LlamaTokenizer"}
        kind = kinds[json.loads(content)["model"]["type"]]
        config: dict[str, Any] = {
            "tokenizer_class": kind if self.sentencepiece_model else "GPT2Tokenizer",
            "add_bos_token": self.start_id is not None,
            "add_eos_token": False,
            "clean_up_tokenization_spaces": False,
            "written_by": _WRITER,
        }
        ids = {"bos_token": self.start_id, "eos_token": next(iter(self.stop_ids), None)}
        config |= {name: self.token(id) for name, id in ids.items() if id is not None}
        if self.chat_template:
            config["chat_template"] = _with_trimmed_blocks(self.chat_template)
        (folder / _TOKENIZER).write_text(content)
        (folder / _TOKENIZER_CONFIG).write_text(json.dumps(config, indent=2))


def tokenizer_files_in(folder: Path) -> tuple[str, ...]:
    """Returns the tokenizer's files if an earlier export wrote them, and not the user."""
    config = folder / _TOKENIZER_CONFIG
    is_ours = config.is_file() and f'"written_by": "{_WRITER}"'.encode() in config.read_bytes()
    return (_TOKENIZER, _TOKENIZER_CONFIG) if is_ours else ()


def _with_trimmed_blocks(template: str) -> str:
    """Applies Jinja's `lstrip_blocks` and `trim_blocks`, which Hugging Face's templates rely on."""
    template = re.sub(r"^[ \t]+(?={[%#](?!\+))", "", template, flags=re.MULTILINE)
    return re.sub(r"(?<=[%#]})\r?\n", "", template)


def _stop_ids_of(model: Any) -> list[int]:
    """Returns the tokens at which the task's `generate` stops, by running it without a model."""
    stop_ids: list[int] = []

    def note_stop_ids(inputs: Any, stop_token_ids: Any = None) -> Any:
        stop_ids.extend(int(id) for id in stop_token_ids or () if id is not None)
        return inputs

    stand_in: Any = object.__new__(type(model))  # Other threads may be generating with the model.
    vars(stand_in).update(vars(model), generate_function=note_stop_ids)
    stand_in.generate([""], max_length=2)
    return stop_ids


def text_format_of(model: keras.Model, chat_template: str | bool | None) -> TextFormat | None:
    """Returns None for a model without a preprocessor."""
    preprocessor: Any = getattr(model, "preprocessor", None)
    if (tokenizer := getattr(preprocessor, "tokenizer", None)) is None:
        return None
    if not (getattr(tokenizer, "proto", None) or getattr(tokenizer, "merges", None) is not None):
        raise ExportError(
            f"Model {model.name!r} has a {type(tokenizer).__name__}, and these runtimes read "
            "byte-pair and SentencePiece tokenizers. Export to a .tflite file, which takes ids."
        )
    packed = preprocessor.generate_preprocess([""], sequence_length=2)
    start_id = int(packed["token_ids"][0][0]) if packed["padding_mask"][0][0] else None
    stop_ids, vocabulary = _stop_ids_of(model), tokenizer.get_vocabulary()
    # Jinja drops the last line break of a template, but not once that is wrapped in another.
    template = chat_template.removesuffix("\n") if isinstance(chat_template, str) else None
    origin = template and "as given"
    for name, markers in _CHAT_FORMATS.items() if chat_template is not False else ():
        if markers.opening not in vocabulary or markers.closing not in vocabulary:
            continue
        if template is None:
            opens_itself = start_id in (None, tokenizer.token_to_id(markers.opening))
            template = "{{ bos_token }}" * (not opens_itself) + markers.template()
            origin = f"{name}, since the vocabulary has its markers"
        if markers.closing in template:
            stop_ids.append(int(tokenizer.token_to_id(markers.closing)))
    return TextFormat(tokenizer, start_id, list(dict.fromkeys(stop_ids)), template, origin)
