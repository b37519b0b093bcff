"""Keeps large constants on disk, so that an export's memory does not grow with the model."""

import contextlib
import contextvars
import dataclasses
import hashlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

_FEWEST_BYTES = 2**18
_scratch: contextvars.ContextVar[tuple[IO[bytes], dict[bytes, int]] | None] = (
    contextvars.ContextVar("scratch", default=None)
)
"""The scratch file, and the offset of each array in it by the array's hash."""


@dataclasses.dataclass(frozen=True, eq=False)
class SpilledArray:
    """An array in the scratch file. It can be read until `spilling_into` ends."""

    file: IO[bytes]
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    digest: bytes


@contextlib.contextmanager
def spilling_into(folder: Path) -> Iterator[None]:
    """Makes `spilled` write to a scratch file in `folder` while the context is open.

    The system's temporary folder is not used, since it may be in RAM.
    """
    with tempfile.TemporaryFile(dir=folder) as file:
        token = _scratch.set((file, {}))
        try:
            yield
        finally:
            _scratch.reset(token)


def spilled(array: np.ndarray) -> np.ndarray | SpilledArray:
    """Moves a large array to the scratch file, if one is open, and returns a handle to it.

    Any other array is returned unchanged. `loaded` gives the array back in both cases.
    """
    if (scratch := _scratch.get()) is None or array.nbytes < _FEWEST_BYTES or array.dtype == object:
        return array
    (file, offsets), content = scratch, np.ascontiguousarray(array).data
    if (digest := hashlib.sha256(content).digest()) not in offsets:
        offsets[digest] = file.seek(0, 2)
        file.write(content)
        file.write(bytes(-array.nbytes % 8))
        file.flush()
    return SpilledArray(file, offsets[digest], array.dtype, array.shape, digest)


def loaded(held: Any) -> Any:
    """Returns the array for a result of `spilled`.

    Each call maps the file again, so the pages leave the process when the result is dropped.
    """
    if not isinstance(held, SpilledArray):
        return held
    return np.asarray(np.memmap(held.file, held.dtype, "r", held.offset, held.shape))


def digest_of(held: np.ndarray | SpilledArray) -> bytes:
    if isinstance(held, SpilledArray):
        return held.digest
    content = repr(held.tolist()).encode() if held.dtype == object else held.ravel().data
    return hashlib.sha256(content).digest()
