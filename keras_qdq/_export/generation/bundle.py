"""The `.litertlm` bundle: a LiteRT file, a tokenizer, and the settings for generating."""

import json
from pathlib import Path
from typing import Any

from keras_qdq._export.generation.program import DecoderProgram
from keras_qdq._export.generation.text import TextFormat


def write(program: DecoderProgram, model: Path, text: TextFormat, path: Path) -> None:
    metadata = _metadata(program, text.stop_ids)
    if text.start_id is not None:
        metadata.start_token.token_ids.ids.append(text.start_id)
    if text.chat_template:
        metadata.jinja_prompt_template = text.chat_template
    tokenizer = text.sentencepiece_model or text.tokenizer_json()
    _pack(model, metadata, tokenizer, path)


def write_with_numbers(program: DecoderProgram, model: Path, text: TextFormat, path: Path) -> None:
    """LiteRT-LM takes and returns only text. In this bundle, a token's text is its id."""
    words = {f"{id};": id for id in range(program.vocabulary_size)}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "0;"},
    }
    _pack(model, _metadata(program, []), json.dumps(tokenizer), path)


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
