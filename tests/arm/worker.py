"""Runs under QEMU, and answers each pickled file and inputs with the file's outputs."""

import os
import pickle
import platform
import sys


def run(path, inputs):
    if path.endswith(".onnx"):
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(None, inputs)
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(path)
    for details, x in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.resize_tensor_input(details["index"], x.shape)
    interpreter.allocate_tensors()
    for details, x in zip(interpreter.get_input_details(), inputs.values(), strict=True):
        interpreter.set_tensor(details["index"], x)
    interpreter.invoke()
    return [interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()]


if __name__ == "__main__":
    assert platform.machine() == "aarch64"
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        pickle.dump(run(*pickle.load(sys.stdin.buffer)), answers)
        answers.flush()
