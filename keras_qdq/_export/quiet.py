"""Hides the logs of converters and runtimes, and lets all other output through."""

import contextlib
import logging
import os
import re
import tempfile
import threading
from collections.abc import Iterator

_LOGGERS = ("absl", "tensorflow", "tf2onnx")
_NATIVE_LOG = re.compile(
    rb"""^(
        [IWE]\d{4}\ [\d:.]+\ +\d+\ \S+:\d+\].* | \d{4}-\d\d-\d\d\ [\d:.]+:\ [IWE]\ \S+:\d+\].*
        | WARNING:\ All\ log\ messages\ before\ absl.* | INFO:\ Created\ TensorFlow\ Lite.*
        | (Custom|Flex)\ ops:\ .* | Details: | \ttf\..* | See\ instructions:\ .*tensorflow.*
        | loc\(.* | error:\ .*'tfl?\..*
    )\n""",
    re.MULTILINE | re.VERBOSE,
)


@contextlib.contextmanager
def without_python_logs() -> Iterator[None]:
    """Drops what the converters log from this thread."""
    thread, had_handlers = threading.get_ident(), bool(logging.root.handlers)

    def is_from_elsewhere(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    names = [name for name in list(logging.root.manager.loggerDict) if name.startswith(_LOGGERS)]
    loggers = [logging.getLogger(name) for name in names]
    for logger in loggers:
        logger.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_from_elsewhere)
        # absl calls `logging.basicConfig`. Undo that, or the user's later call would do nothing.
        for handler in [] if had_handlers else logging.root.handlers[:1]:
            if type(handler) is logging.StreamHandler:
                logging.root.removeHandler(handler)


@contextlib.contextmanager
def without_native_logs() -> Iterator[None]:
    """Buffers standard error, and then prints it without TensorFlow's and LiteRT's log lines."""
    with tempfile.TemporaryFile() as held, open(os.dup(2), "wb") as stderr:
        os.dup2(held.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            held.seek(0)
            stderr.write(_NATIVE_LOG.sub(b"", held.read()))
