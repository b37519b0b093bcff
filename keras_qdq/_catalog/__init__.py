"""What each kind of layer and operation means to quantization, in one module per family.

A family enters its rows and expansions in the `registry` when it is imported, which happens here.
"""

# ruff: noqa: F401, I001
from keras_qdq._catalog import attention, cells, convolutions, elementwise, functions, inert
from keras_qdq._catalog import linear, moving, norm, pooling, products, recurrent, resizing
from keras_qdq._catalog import scaling, selecting, sizes, softmax, statistics, tables
