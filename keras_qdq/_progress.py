"""A progress bar for work on each weight of a model, if there are enough of them to wait for."""

import contextlib
from collections.abc import Callable, Iterator

import keras

_MILLION = 10**6
_MANY_WEIGHTS = 20 * _MILLION


@contextlib.contextmanager
def weights_progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function that takes the number of weights just done. The bar counts millions."""
    if total < _MANY_WEIGHTS or not keras.utils.is_interactive_logging_enabled():
        yield lambda count: None
        return
    print(f"{title}, in millions of weights:")
    bar, done = keras.utils.Progbar(total // _MILLION, unit_name="million"), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        bar.update(min(done // _MILLION, bar.target - 1), finalize=False)

    yield advance
    bar.update(bar.target, finalize=True)
