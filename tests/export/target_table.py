"""The table of layers in docs/export.md, as the kinds of the zoo that each cell stands for."""

import re

import zoo
from checks import TESTS

KINDS = [*zoo.KINDS, *zoo.WITH_INTEGERS, *zoo.RECURRENT]
COLUMNS = ["micro", "micro at 16 bits", "ethos-u", "litert", "onnxruntime"]
# By the first name in each row.
_KINDS_OF_ROWS = {
    "Dense": "dense.*|einsum(_transposed|_ellipsis)?|time_distributed|dropout",
    "Conv1D": "conv.*|depthwise.*|separable.*|transposed.d",
    "BatchNormalization": "batch_norm.*|rescaling|.*pixels|samples",
    "Normalization": "normalization",
    "Add": "add.*|subtract|multiply|average|maximum|concatenate.*|dot|matmul|einsum_op|operators",
    "MaxPooling2D": ".*_pool.*",
    "Reshape": "reshaping|padding|cropping|slicing|patches|repeat_vector|upsampling.d",
    "UpSampling2D": "upsampling_bilinear",
    "max": "reductions",
    "relu": "relu6?|leaky_relu.*|prelu|(hard_)?(sigmoid|swish)|tanh|softmax.*|argmax",
    "gelu": "[gs]?elu|mish|softplus|softsign|relu_with_ceiling",
    "LayerNormalization": "layer_norm.*|rms_norm",
    "MultiHeadAttention": "attention(_over_image)?",
    "Embedding": "embedding|attention_causal|masked_attention",
    "LSTM": "lstm|gru|bidirectional",
}


def kinds_that_are(cell, column):
    section = (TESTS.parent / "docs/export.md").read_text().split("\n## Layers on each target")[1]
    rows = re.findall(r"^\| `(\w+)`.*? \| (.*) \|$", section.split("\n## ")[0], re.MULTILINE)
    names = [name for name, cells in rows if cells.split(" | ")[COLUMNS.index(column)] == cell]
    return [kind for name in names for kind in KINDS if re.fullmatch(_KINDS_OF_ROWS[name], kind)]
