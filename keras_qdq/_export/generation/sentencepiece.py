"""A SentencePiece model as a Hugging Face `tokenizer.json`, which onnxruntime-genai reads."""

from typing import Any

_SPACE = "\u2581"
_WORDS = {
    "type": "Split",
    "pattern": {"Regex": " *[^ ]+| +"},
    "behavior": "Isolated",
    "invert": False,
}
"""No piece spans two words. Without this, the runtime would also cut at digits and punctuation."""


def as_tokenizer_json(proto: bytes) -> dict[str, Any]:
    from sentencepiece import sentencepiece_model_pb2 as schema

    model = schema.ModelProto.FromString(proto)
    kinds, trainer = schema.ModelProto.SentencePiece, model.trainer_spec
    added = [
        {"id": id, "content": piece.piece, "special": piece.type != kinds.USER_DEFINED}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for id, piece in enumerate(model.pieces)
        if piece.type in (kinds.UNKNOWN, kinds.CONTROL, kinds.USER_DEFINED)
    ]
    has_prefix = model.normalizer_spec.add_dummy_prefix
    normalizers: list[Any] = [{"type": "Prepend", "prepend": _SPACE}] * has_prefix
    normalizers.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
    decoders: list[Any] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoders += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    decoders += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * has_prefix
    if trainer.model_type == trainer.BPE:
        ids = {piece.piece: id for id, piece in enumerate(model.pieces)}
        unknown = model.pieces[trainer.unk_id].piece
        core = {"type": "BPE", "unk_token": unknown, "fuse_unk": True, "vocab": ids}
        core["merges"] = _merges([piece for piece in model.pieces if piece.type == kinds.NORMAL])
    else:
        scores = [[piece.piece, piece.score] for piece in model.pieces]
        core = {"type": "Unigram", "unk_id": trainer.unk_id, "vocab": scores}
    return {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": _WORDS if core["type"] == "BPE" else None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": core | {"byte_fallback": trainer.byte_fallback},
    }


def _merges(pieces: list[Any]) -> list[list[str]]:
    """SentencePiece joins the two neighbours whose joint piece has the best score, in any cut."""
    known = {piece.piece for piece in pieces}
    texts = (piece.piece for piece in sorted(pieces, key=lambda piece: -piece.score))
    cuts = ([text[:n], text[n:]] for text in texts for n in range(1, len(text)))
    return [cut for cut in cuts if known.issuperset(cut)]
