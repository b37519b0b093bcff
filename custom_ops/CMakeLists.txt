set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
# Each step must round on its own, as it does in TensorFlow's ops: no fused multiply-add.
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-Wall;-Wextra>")

add_library(tensorflow INTERFACE)
target_include_directories(tensorflow SYSTEM INTERFACE "${TF_INCLUDE}")
target_compile_options(tensorflow INTERFACE ${TF_COMPILE_FLAGS})
target_compile_definitions(tensorflow INTERFACE NDEBUG)  # As TensorFlow itself was built.
target_link_libraries(tensorflow INTERFACE ${TF_LINK_FLAGS})

# TensorFlow carries Highway's headers, and exports its run-time dispatch.
add_library(highway INTERFACE)
target_include_directories(highway SYSTEM INTERFACE "${TF_INCLUDE}/external/highway")
target_link_libraries(highway INTERFACE ${TF_LINK_FLAGS})

add_library(cpu_kernels OBJECT
  kernels/cpu_device.cc kernels/cpu_loops.cc kernels/groups.cc kernels/instructions.cc
  kernels/look_up.cc kernels/product.cc kernels/program.cc kernels/float_product.cc)
target_link_libraries(cpu_kernels PUBLIC highway)

add_library(keras_qdq_cpu MODULE tensorflow/op_defs.cc tensorflow/cpu_backend.cc)
target_link_libraries(keras_qdq_cpu PRIVATE cpu_kernels tensorflow)
target_link_options(keras_qdq_cpu PRIVATE LINKER:--no-undefined)
install(TARGETS keras_qdq_cpu DESTINATION keras_qdq/lib)

file(CONFIGURE OUTPUT build.json CONTENT [[
{"tensorflow": "@TF_VERSION@"}
]])
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/build.json" DESTINATION keras_qdq/lib)

if(KERAS_QDQ_CUDA AND TF_HAS_CUDA)
  include(cuda.cmake)
endif()
