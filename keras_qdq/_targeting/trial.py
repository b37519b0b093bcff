"""An export before any training. Only the converter knows which ops a layer comes to."""

import tempfile
from pathlib import Path

import keras
import numpy as np

from keras_qdq._export.api import backend_for, check_float_ops, converting
from keras_qdq._export.backend import Options
from keras_qdq._export.program import Program
from keras_qdq._export.result import ConversionError, ExportError
from keras_qdq._running import restoring
from keras_qdq._targeting.checks import KEEP_FLOAT
from keras_qdq._targets.target import Target
from keras_qdq.layers._control import layers_of
from keras_qdq.layers._fake_quant import FakeQuant
from keras_qdq.layers._quantizer import Quantizer


def try_export(model: keras.Model, target: Target) -> str | None:
    """Raises if the file can't be written, or does not run. Returns a warning if it can't tell."""
    try:
        backend = backend_for(target.format, target)
    except ExportError as error:
        return f"Whether {target.runtime} runs this model was not tried. {error}"
    switches = [quantizer.enabled for quantizer in layers_of(model, Quantizer)]
    blank = [q for q in layers_of(model, FakeQuant) if q.sharing.observes and not q.has_range()]
    with (
        restoring([*switches, *(q.bounds for q in blank)]),
        tempfile.TemporaryDirectory() as folder,
    ):
        for switch in switches:
            switch.assign(1)
        for quantizer in blank:
            quantizer.bounds.assign([-1.0, 1.0])
        program, path = Program(model, None, model.inputs[0].shape[0] or 1), Path(folder, "trial")
        try:
            with converting():
                float_ops = backend.audit(path, backend.write(program, path, Options()))
                runner = backend.load(path, program)
                if target.is_microcontroller:  # Some of its kernels check their types only now.
                    check_float_ops(program, float_ops, f"Replace each, or {KEEP_FLOAT}.")
                    specs = program.input_specs
                    runner([np.zeros(spec.shape, spec.dtype.as_numpy_dtype) for spec in specs])
        except ConversionError as error:
            raise ValueError(f"{error.cause} Replace the layer.") from error
        except ExportError as error:
            raise ValueError(f"The target {target.name!r} can't run this model. {error}") from error
    return None
