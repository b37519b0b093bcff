"""The progress bars of long jobs."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras

_MILLION = 10**6
_MANY_WEIGHTS = 20 * _MILLION
_is_quiet = contextvars.ContextVar("is_quiet", default=False)


def progress_bar(
    title: str, total: int | None, unit: str, verbose: bool = True
) -> keras.utils.Progbar:
    """Returns a bar that moves in a terminal or notebook, and prints one final line in a log."""
    is_interactive = keras.utils.is_interactive_logging_enabled()
    if verbose and is_interactive:
        print(f"{title}:")
    is_watched = "ipykernel" in sys.modules or (sys.stdout is not None and sys.stdout.isatty())
    moves = is_watched and is_interactive
    return keras.utils.Progbar(total, verbose=(1 if moves else 2) * verbose, unit_name=unit)


def with_progress(
    title: str, batches: Iterable[Any], total: int | None, verbose: bool
) -> Iterator[Any]:
    bar, done = progress_bar(title, total, "batch", verbose), 0
    for done, batch in enumerate(batches, 1):
        yield batch
        bar.update(done, finalize=False)
    bar.target = done
    bar.update(done, finalize=True)


@contextlib.contextmanager
def weights_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of weights just done.

    The bar counts millions, and shows only if there are enough weights to wait for.
    """
    if total < _MANY_WEIGHTS or _is_quiet.get() or not keras.utils.is_interactive_logging_enabled():
        yield lambda count: None
        return
    bar, done = progress_bar(title, total // _MILLION, "million weights"), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        bar.update(min(done // _MILLION, bar.target - 1), finalize=False)

    yield advance
    bar.update(bar.target, finalize=True)


@contextlib.contextmanager
def without_weights_progress() -> Iterator[None]:
    """Hides the bars of `weights_progress`, since a search over many models shows its own bar."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
