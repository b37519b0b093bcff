"""What each kind of layer and operation means to quantization, in one module per family.

A family enters its rows and expansions in the `registry` when it is imported, which happens here.
"""

from keras_qdq._catalog import (  # noqa: F401
    attention,
    cells,
    elementwise,
    inert,
    linear,
    moving,
    norm,
    pooling,
    recurrent,
    sizes,
    tables,
)
