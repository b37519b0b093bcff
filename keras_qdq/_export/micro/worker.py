"""A script that runs TFLite Micro, for `running.py`. It imports nothing of ours.

It answers each pickle on standard input with one on standard output. The first is a file, and each
later one is a list of inputs.
"""

import os
import pickle
import sys

from tflite_micro.python.tflite_micro import runtime


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    content, arena_bytes, output_count = pickle.load(sys.stdin.buffer)
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_bytes)
    interpreter.print_allocations()
    outputs: list[object] = []
    while True:
        pickle.dump(outputs, answers)
        answers.flush()
        for number, x in enumerate(pickle.load(sys.stdin.buffer)):
            interpreter.set_input(x, number)
        interpreter.invoke()
        outputs = [interpreter.get_output(number) for number in range(output_count)]


if __name__ == "__main__":
    serve()
