# The GPU kernels, in a library of their own and with their own copy of the CUDA runtime, which need
# not be the release that TensorFlow uses.

check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  message(STATUS "No working nvcc: GPU tensors will use plain TensorFlow ops.")
  return()
endif()

list(GET KERAS_QDQ_CUDA_ARCHITECTURE 0 oldest)
# CMake's own check does not try our flags or headers, and a failure later would stop the install.
set(cuda_flags -std=c++17 --extended-lambda --fmad=false --ftz=true)
file(CONFIGURE OUTPUT probe.cu CONTENT [[
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <functional>
__global__ void Kernel() {}
int main() { return cudaLaunchKernelEx(static_cast<cudaLaunchConfig_t*>(nullptr), Kernel); }
]])
execute_process(
  COMMAND "${CMAKE_CUDA_COMPILER}" ${cuda_flags} -arch=sm_${oldest}
          -c probe.cu -o probe.o
  WORKING_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}"
  RESULT_VARIABLE probe_failed
  ERROR_VARIABLE probe_log)
if(probe_failed)
  message(WARNING "nvcc cannot build keras_qdq: GPU tensors will use plain TensorFlow ops.\n"
                  "${probe_log}")
  return()
endif()

# This machine's own GPUs get machine code, which spares them a compilation on first use, and runs on
# a driver that is older than nvcc within a major release.
set(CMAKE_CUDA_ARCHITECTURES ${KERAS_QDQ_CUDA_ARCHITECTURE})
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE installed ERROR_QUIET)
execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known)
string(REPLACE "." "" installed "${installed}")
string(REGEX MATCHALL "[0-9]+" installed "${installed}")
foreach(gpu IN LISTS installed)
  if(known MATCHES "sm_${gpu}\n" AND gpu GREATER oldest AND NOT gpu IN_LIST CMAKE_CUDA_ARCHITECTURES)
    list(APPEND CMAKE_CUDA_ARCHITECTURES ${gpu})
  endif()
endforeach()
message(STATUS "Compiling the CUDA kernels for: ${CMAKE_CUDA_ARCHITECTURES}")
set(CMAKE_CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)

add_library(cuda_kernels STATIC kernels/cuda_device.cu)
target_compile_options(cuda_kernels PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_flags}>")

add_library(keras_qdq_cuda MODULE tensorflow/cuda_backend.cc)
target_include_directories(keras_qdq_cuda SYSTEM PRIVATE
  "${TF_INCLUDE}/external/cuda_cudart/include" "${TF_INCLUDE}/external/cuda_nvcc/include")
target_link_libraries(keras_qdq_cuda PRIVATE cuda_kernels tensorflow)
# Keeps our CUDA runtime's symbols apart from TensorFlow's.
target_link_options(keras_qdq_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
install(TARGETS keras_qdq_cuda DESTINATION keras_qdq/lib)
