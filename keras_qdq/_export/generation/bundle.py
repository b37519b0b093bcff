"""The `.litertlm` bundle: a LiteRT file, a tokenizer, and the settings for generating."""

import json
from pathlib import Path
from typing import Any

from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.text import TextFormat

_CONTENTS_AS_TEXT = """
{%- set plain = namespace(messages=[]) -%}
{%- for message in messages -%}
  {%- set parts = [{"text": message.content}] if message.content is string else message.content -%}
  {%- set content = parts | map(attribute="text") | join -%}
  {%- set plain.messages = plain.messages + [dict(message, content=content)] -%}
{%- endfor -%}
{%- set messages = plain.messages -%}
"""
"""The runtime gives a message's content as a list of parts, where most templates expect text."""


def write(program: DecoderProgram, model: Path, text: TextFormat, path: Path) -> None:
    metadata = _metadata(program, text.stop_ids)
    if text.start_id is not None:
        metadata.start_token.token_ids.ids.append(text.start_id)
    if text.chat_template:
        metadata.jinja_prompt_template = _adapted_template(text)
    tokenizer = text.sentencepiece_model or text.tokenizer_json()
    _pack(model, metadata, tokenizer, path)


def _adapted_template(text: TextFormat) -> str:
    """Makes a Hugging Face template fit the runtime, which adds the start token by itself."""
    ids = text.start_id, text.stop_ids[0]
    start, end = ("" if id is None else text.token(id) for id in ids)
    return (
        f"{{%- set bos_token = {json.dumps(start)} -%}}{{%- set eos_token = {json.dumps(end)} -%}}"
        f"{_CONTENTS_AS_TEXT}{{%- set chat %}}{text.chat_template}{{% endset -%}}"
        f"{{{{ chat[{len(start)}:] if chat[:{len(start)}] == bos_token else chat }}}}"
    )


def write_with_numbers(program: DecoderProgram, model: Path, path: Path) -> None:
    """LiteRT-LM takes and returns only text. In this bundle, a token's text is its id."""
    words = {f"{id};": id for id in range(program.vocabulary_size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "0;"},
    }
    # The runtime wants a stop token, so it gets one that never comes.
    _pack(model, _metadata(program, [program.vocabulary_size]), json.dumps(tokenizer), path)


def _metadata(program: DecoderProgram, stop_ids: list[int]) -> Any:
    from litert_lm_builder.runtime.proto.llm_metadata_pb2 import LlmMetadata

    return LlmMetadata(
        max_num_tokens=program.context_length,
        stop_tokens=[{"token_ids": {"ids": [id]}} for id in stop_ids],
        llm_model_type={"generic_model": {}},
    )


def _pack(model: Path, metadata: Any, tokenizer: bytes | str, path: Path) -> None:
    """A tokenizer is the bytes of a SentencePiece model, or the text of a `tokenizer.json`."""
    import litert_lm_builder

    builder = litert_lm_builder.LitertLmFileBuilder()
    (settings := model.with_suffix(".pb")).write_bytes(metadata.SerializeToString())
    builder.add_llm_metadata(str(settings))
    if isinstance(tokenizer, bytes):
        (part := model.with_suffix(".spm")).write_bytes(tokenizer)
        builder.add_sentencepiece_tokenizer(str(part))
    else:
        (part := model.with_suffix(".json")).write_text(tokenizer)
        builder.add_hf_tokenizer(str(part))
    builder.add_tflite_model(str(model), litert_lm_builder.TfLiteModelType.PREFILL_DECODE)
    with path.open("wb") as file:
        builder.build(file)
