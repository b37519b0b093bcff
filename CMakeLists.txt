# Builds the op libraries into keras_qdq/lib. A missing tool costs speed, never the installation:
# without a library, the package runs on plain TensorFlow ops and says so.

cmake_minimum_required(VERSION 3.24)
project(keras_qdq LANGUAGES NONE)
include(CheckLanguage)

option(KERAS_QDQ_CUDA "Build the CUDA kernels if nvcc works" ON)
set(KERAS_QDQ_CUDA_ARCHITECTURE 75 CACHE STRING
    "Compute capabilities to compile for. The driver compiles their PTX for any later GPU.")

if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(WARNING "keras_qdq's native kernels build only on Linux.")
  return()
endif()
check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  message(WARNING "No C++ compiler: installing keras_qdq without its native kernels.")
  return()
endif()
enable_language(CXX)

find_package(Python REQUIRED COMPONENTS Interpreter)
# -I would hide the build environment, which pip passes in PYTHONPATH.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -P "${PROJECT_SOURCE_DIR}/custom_ops/tensorflow_flags.py"
  OUTPUT_VARIABLE tensorflow_variables
  ERROR_VARIABLE tensorflow_log
  RESULT_VARIABLE tensorflow_failed)
if(tensorflow_failed)
  message(FATAL_ERROR "Install TensorFlow first, or build with isolation.\n${tensorflow_log}")
endif()
cmake_language(EVAL CODE "${tensorflow_variables}")
if(TF_VERSION VERSION_LESS 2.22)
  message(WARNING "TensorFlow ${TF_VERSION} lacks the Highway library that 2.22 has: "
                  "installing keras_qdq without its native kernels.")
  return()
endif()

find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER "")
endif()
add_subdirectory(custom_ops)
