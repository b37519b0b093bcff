"""What each kind of layer and operation means to quantization, in one module per family.

A family enters its rows and expansions in the `registry` when it is imported, which happens here.
"""

# ruff: noqa: F401, I001
from keras_qdq._catalog import attention, cells, elementwise, inert, linear, moving, norm
from keras_qdq._catalog import pooling, recurrent, sizes, tables
