PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
HUB := build/hub
ARM := build/aarch64
packages = $$($(1)/bin/python -c "import site; print(site.getsitepackages()[0])")
NATIVE_SOURCES := CMakeLists.txt $(shell find custom_ops -type f)

export TF_CPP_MIN_LOG_LEVEL ?= 2
# Two test processes keep two cores busy, and idle threads that spin would only slow them down.
# The quick tests keep their thread pools, so that the kernels are also tested on several threads.
ONE_THREAD := OMP_NUM_THREADS=1 TF_NUM_INTRAOP_THREADS=1 TF_NUM_INTEROP_THREADS=1

.PHONY: install demo test test-slow test-hub test-arm lint docs wheel
.PHONY: pretrained language-model generation post-training budgets latency

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml $(NATIVE_SOURCES)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q 'tensorflow==2.22.*' scikit-build-core cmake ninja
	PATH="$(abspath $(BIN)):$$PATH" python -m pip install -q --no-build-isolation \
		-Cbuild-dir=build/dev -e '.[dev,onnx,tf2onnx,ethos-u,plot]'
	touch $@

# At any lower level, TensorFlow prints an error on a machine that has no GPU.
demo: install
	TF_CPP_MIN_LOG_LEVEL=3 KERAS_QDQ_KERNELS=native $(BIN)/python examples/quickstart.py

test: install
	$(BIN)/python -m pytest -q -n 2 -m 'not slow'

test-slow: install
	$(ONE_THREAD) $(BIN)/python -m pytest -q -n 2 --dist loadgroup -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	find custom_ops keras_qdq examples tests -name '*.[ch]' -o -name '*.cc' -o -name '*.cu' \
		| xargs $(BIN)/clang-format --dry-run --Werror

docs: install
	$(BIN)/mkdocs build --quiet

wheel: install
	PYTHON=$(abspath $(BIN))/python tools/build_wheel.sh

# keras-hub does not import with Keras 3.16. This environment has the older packages that it needs,
# and takes all others, and keras_qdq, from the main one.
$(HUB)/.installed: $(VENV)/.installed
	$(BIN)/uv venv -q --allow-existing --python $(BIN)/python $(HUB)
	$(BIN)/uv pip install -q --python $(HUB) --no-deps 'keras==3.15.*' 'keras-hub==0.32.*' \
		'tensorflow-text==2.22.*' 'litert-lm-api==0.20.*' 'litert-lm-builder==0.18.*' \
		'onnxruntime-genai==0.18.*'
	$(BIN)/uv pip install -q --python $(HUB) 'tokenizers<1' 'kagglesdk==0.1.28' kagglehub regex \
		sentencepiece safetensors scikit-image huggingface_hub tomli
	echo "import site; site.addsitedir('$(call packages,$(VENV))')" > $(call packages,$(HUB))/main.pth
	touch $@

test-hub: $(HUB)/.installed
	$(ONE_THREAD) $(HUB)/bin/python -m pytest -q -n 2 tests/hub/test_*.py

# LiteRT and ONNX Runtime for 64-bit ARM, which run under QEMU.
$(ARM)/.installed: $(VENV)/.installed
	PYTHON=$(BIN)/python tools/install_aarch64.sh $(ARM)
	touch $@

# The Cortex-M boards need clang, and the packages that examples/board/run names.
test-arm: $(ARM)/.installed
	$(ONE_THREAD) $(BIN)/python -m pytest -q -n 2 tests/arm/test_*.py

pretrained: $(HUB)/.installed
	$(HUB)/bin/python benchmarks/pretrained.py

language-model: $(HUB)/.installed
	$(HUB)/bin/python benchmarks/language_model.py $(TEXT)

generation: $(HUB)/.installed
	$(HUB)/bin/python benchmarks/generation.py $(ARGS)

post-training: $(HUB)/.installed
	$(HUB)/bin/python benchmarks/post_training.py $(ARGS)

budgets: $(HUB)/.installed
	$(HUB)/bin/python benchmarks/budgets.py $(ARGS)

latency: $(HUB)/.installed
	$(BIN)/uv pip install -q --python $(HUB) --no-deps litert-quantizer litert-lm-builder onnx-ir \
		immutabledict sympy mpmath
	$(HUB)/bin/python benchmarks/latency.py $(ARGS)
