"""What keras_qdq needs from LiteRT's interpreter and that it does not make public."""

from typing import Any


def delegated_ends(interpreter: Any) -> list[tuple[set[int], set[int]]]:
    """The input and output tensors of each part of the graph that a delegate has taken."""
    parts = (op for op in interpreter._get_ops_details() if op["op_name"] == "DELEGATE")
    return [(set(part["inputs"]), set(part["outputs"])) for part in parts]
