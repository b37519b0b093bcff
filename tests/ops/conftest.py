import contextlib

import pytest

from keras_qdq.ops._library import build_info, stock_ops


@pytest.fixture(scope="session")
def native():
    if not build_info()["native"]:
        pytest.skip("the op library is not loaded")


@pytest.fixture(scope="module", params=["native", "portable"])
def implementation(request):
    if request.param == "native":
        request.getfixturevalue("native")
    return request.param


@pytest.fixture
def kernels(implementation):
    """Runs a test once on the native ops and once on their portable twin."""
    with stock_ops() if implementation == "portable" else contextlib.nullcontext():
        yield implementation
