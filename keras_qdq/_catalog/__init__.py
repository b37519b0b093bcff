"""How each kind of layer and operation is quantized, with one module for each family of layers.

Importing a family's module adds its traits (`Row`) and expansions to the `registry`. This module
imports all families.
"""

# ruff: noqa: F401, I001
from keras_qdq._catalog import attention, cells, convolutions, elementwise, functions, inert
from keras_qdq._catalog import linear, moving, norm, pooling, products, recurrent, resizing
from keras_qdq._catalog import scaling, selecting, sizes, softmax, statistics, tables
