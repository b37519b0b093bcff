# The kernels' own tests, which use no part of TensorFlow but its copy of Highway.
# tests/ops/test_kernels.py builds and runs them; each program lands in $(OUT).
#
#   cpu_test, cpu_test_sanitized   Need TENSORFLOW, the folder of the tensorflow package.
#   cpu_test_arm                   Needs that too, and a cross compiler. Runs under qemu-aarch64.
#   cuda_test                      Needs only nvcc. Takes --benchmark.
#   cuda_test_emulated             The same source, run on the CPU under the sanitizers.

OUT ?= ../../build/kernel_tests
NVCC ?= nvcc
ARM_CXX ?= aarch64-linux-gnu-g++
CUDA_CODE := $(if $(CUDA_ARCHITECTURE),sm_$(CUDA_ARCHITECTURE),native)
CCACHE := $(shell command -v ccache)

FLAGS := -std=c++17 -ffp-contract=off -I.. -isystem $(TENSORFLOW)/include/external/highway
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
# With the sanitizers each instruction set takes a minute to compile, so they get this CPU's best.
ONLY_NATIVE := -march=native -DHWY_COMPILE_ONLY_STATIC
HIGHWAY := -L$(TENSORFLOW) -Wl,-rpath,$(TENSORFLOW) -l:libtensorflow_framework.so.2 -pthread
HEADERS := $(wildcard *.h cuda_emulation/*.h ../kernels/*.h)
CPU := cpu_loops.o cpu_device.o float_product.o instructions.o look_up.o product.o program.o cpu_test.o
VPATH := ../kernels

PROGRAMS := cpu_test cpu_test_sanitized cpu_test_arm cuda_test cuda_test_emulated
.PHONY: $(PROGRAMS)
$(PROGRAMS): %: $(OUT)/%

$(OUT)/cpu_test: $(CPU:%=$(OUT)/release/%)
	$(CXX) $^ $(HIGHWAY) -o $@

# On any CPU, the sanitized product has the layout and the corrections that VNNI needs.
$(OUT)/sanitized/product.o: FLAGS += -DQDQ_AS_IF_VNNI
$(OUT)/arm/product.o: FLAGS += -march=armv8.2-a+dotprod

$(OUT)/cpu_test_sanitized: $(CPU:%=$(OUT)/sanitized/%)
	$(CXX) $(SANITIZE) $^ -pthread -o $@

$(OUT)/cpu_test_arm: $(CPU:%=$(OUT)/arm/%)
	$(ARM_CXX) -static $^ -pthread -o $@

$(OUT)/cuda_test_emulated: $(OUT)/sanitized/cuda_device.o $(OUT)/sanitized/cuda_test.o
	$(CXX) $(SANITIZE) $^ -o $@

$(OUT)/cuda_test: cuda_device.cu cuda_test.cc cuda_benchmark.cc $(HEADERS)
	@mkdir -p $(@D)
	$(NVCC) -std=c++17 -O3 --extended-lambda --fmad=false --ftz=true -Xcompiler -ffp-contract=off \
	    -arch=$(CUDA_CODE) -I.. $(filter-out %.h,$^) -o $@

$(OUT)/release/%.o: %.cc $(HEADERS)
	@mkdir -p $(@D)
	$(CCACHE) $(CXX) $(FLAGS) -O3 -DNDEBUG -c $< -o $@

$(OUT)/arm/%.o: %.cc $(HEADERS)
	@mkdir -p $(@D)
	$(CCACHE) $(ARM_CXX) $(FLAGS) -O2 -DNDEBUG -DHWY_COMPILE_ONLY_STATIC -Wno-psabi -c $< -o $@

$(OUT)/sanitized/%.o: %.cc $(HEADERS)
	@mkdir -p $(@D)
	$(CCACHE) $(CXX) $(FLAGS) -O1 $(SANITIZE) $(ONLY_NATIVE) -Icuda_emulation -c $< -o $@

$(OUT)/sanitized/%.o: %.cu $(HEADERS)
	@mkdir -p $(@D)
	$(CCACHE) $(CXX) $(FLAGS) -O1 $(SANITIZE) -Icuda_emulation -x c++ -c $< -o $@
