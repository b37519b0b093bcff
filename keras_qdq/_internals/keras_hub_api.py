"""The private API of keras-hub's tokenizers. `tests/hub/` fails when it moves."""

from typing import Any


def special_tokens(tokenizer: Any) -> dict[str, str]:
    """Returns each special token by its attribute, such as "end_token"."""
    names = getattr(tokenizer, "_special_token_attrs", ())
    return {name: getattr(tokenizer, name) for name in names}


def set_special_tokens(tokenizer: Any, tokens: dict[str, str]) -> None:
    for name in special_tokens(tokenizer):
        del vars(tokenizer)[name], vars(tokenizer)[f"{name}_id"]
    tokenizer._special_token_attrs = []
    for name, token in tokens.items():
        tokenizer._add_special_token(token, name)


def byte_pair_json(tokenizer: Any) -> str:
    """Returns the `tokenizer.json` of the Hugging Face tokenizer inside a `BytePairTokenizer`."""
    tokenizer._maybe_initialized_tokenizers()
    return str(tokenizer._tokenizer.to_str())
