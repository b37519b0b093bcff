PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NATIVE_SOURCES := CMakeLists.txt $(shell find custom_ops -type f)

export TF_CPP_MIN_LOG_LEVEL ?= 2

.PHONY: install demo test test-slow lint wheel pretrained

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'tensorflow==2.22.*' scikit-build-core cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" python -m pip install -q --no-build-isolation \
		-Cbuild-dir=build/dev -e '.[dev,onnx,ethos-u,plot]'
	touch $@

demo: install
	KERAS_QDQ_KERNELS=native $(BIN)/python examples/quickstart.py

test: install
	$(BIN)/python -m pytest -q -n 2 -m 'not slow'

test-slow: install
	$(BIN)/python -m pytest -q -n 2 --dist loadgroup -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find custom_ops -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh' \
		| xargs $(BIN)/clang-format --dry-run --Werror

wheel: install
	PYTHON=$(abspath $(BIN))/python tools/build_wheel.sh

# keras-hub does not import with Keras 3.16. This runs the checkout, on the portable kernels.
pretrained: install
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python build/hub
	$(BIN)/uv pip install -q --python build/hub keras==3.15.1 keras-hub==0.32.* tensorflow \
		ai-edge-litert onnx onnxruntime tf2onnx==1.17.* huggingface_hub safetensors scikit-image
	PYTHONPATH=. KERAS_QDQ_KERNELS=portable build/hub/bin/python benchmarks/pretrained.py
