from typing import Any


def estimate(writer: Any, calls: int) -> int:
    return 0
