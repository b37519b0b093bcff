"""Keras's layers that have no integer form, each with the reason that messages and docs give."""

_BY_REASON = {
    "it runs code that can't be read": "Lambda TFSMLayer FlaxLayer JaxLayer TorchModuleWrapper",
    "it makes ids from raw values, which must not be rounded": """Discretization Hashing
        HashedCrossing IntegerLookup StringLookup TextVectorization""",
    "a spectrum spans too many orders of magnitude": "MelSpectrogram STFTSpectrogram",
    "it maps each image through a curve that it computes from that image": """AutoContrast
        Equalization ContrastLimitedAdaptiveHistogramEqualization""",
    "it edits lists of boxes, which belongs in the input pipeline": "MaxNumBoundingBoxes",
    "it rounds its weights in a way of its own": "TernaryDense",
}
IN_FLOAT = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}
"""The reason for each such layer, by its name in `keras.layers`."""
