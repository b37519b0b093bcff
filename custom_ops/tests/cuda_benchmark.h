// The speed of the CUDA kernels, which only a real GPU can tell.

#ifndef KERAS_QDQ_TESTS_CUDA_BENCHMARK_H_
#define KERAS_QDQ_TESTS_CUDA_BENCHMARK_H_

namespace qdq {

// Prints two Markdown tables: bandwidth as a share of a device copy's, and the time of small calls.
void PrintBenchmark();

}  // namespace qdq

#endif  // KERAS_QDQ_TESTS_CUDA_BENCHMARK_H_
