from typing import Any


def estimate(writer: Any) -> int:
    return 0
