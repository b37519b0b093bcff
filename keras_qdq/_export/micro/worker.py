"""A script that runs TFLite Micro for `running.py`. It imports nothing from keras_qdq.

It answers each pickled request on standard input with a pickle on standard output. The first
request holds the model file. Each later request is a list of inputs to run, or an arena size to
try.
"""

import os
import pickle
import sys
from typing import Any

from tflite_micro.python.tflite_micro import runtime


def run(interpreter: Any, inputs: list[Any], output_count: int) -> list[Any]:
    for number, x in enumerate(inputs):
        interpreter.set_input(x, number)
    interpreter.invoke()
    return [interpreter.get_output(number) for number in range(output_count)]


def fits(content: bytes, arena_bytes: int, inputs: list[Any]) -> bool:
    """Returns whether the model runs in an arena of this size.

    The trial runs in a child process, since too small an arena may abort or corrupt the process.
    """
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        run(runtime.Interpreter.from_bytes(content, arena_size=arena_bytes), inputs, 0)
        os._exit(0)
    finally:
        os._exit(1)


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    content, arena_bytes, output_count = pickle.load(sys.stdin.buffer)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    interpreter.print_allocations()
    answer: object = []
    inputs: list[Any] = []
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        if isinstance(request := pickle.load(sys.stdin.buffer), int):
            answer = fits(content, request, inputs)
        else:
            answer = run(interpreter, inputs := request, output_count)


if __name__ == "__main__":
    serve()
