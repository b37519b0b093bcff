// Checks every CUDA kernel against the reference. With --benchmark, also times them.
// Exits with 77 if there is no GPU.

#include <cuda_runtime.h>

#include <cstdio>
#include <string>
#include <vector>

#include "kernels/cuda_device.h"
#include "tests/cuda_benchmark.h"
#include "tests/cuda_check.h"
#include "tests/scenarios.h"

namespace qdq {

namespace {

class CudaMachine {
 public:
  using Device = CudaDevice;

  void* Allocate(size_t bytes) {
    Check(cudaMallocManaged(&blocks_.emplace_back(), std::max<size_t>(bytes, 1)));
    return blocks_.back();
  }

  void Release() {
    for (void* block : blocks_) Check(cudaFree(block));
    blocks_.clear();
  }

  template <class F>
  void Run(F f) {
    Device device(nullptr, [this](size_t bytes) { return Allocate(bytes); });
    f(device);
    Check(device);
    Check(cudaDeviceSynchronize());
  }

 private:
  std::vector<void*> blocks_;
};

int Test() {
  ReferenceMachine reference;
  CudaMachine gpu;
  int failures = 0;
  for (const Case& c : AllCases()) {
    const auto actual = RunCase(gpu, c);
    failures += Compare("CUDA", c, actual, RunCase(reference, c));
    failures += Compare("a second run", c, RunCase(gpu, c), actual, /*exactly=*/true);
  }
  std::printf("%zu cases, %d failures\n", AllCases().size(), failures);
  return failures;
}

#ifdef QDQ_EMULATED_CUDA
// What an H100 would be given for a million elements with one range, at the least occupancy that
// the kernels are compiled for.
void PrintLaunches() {
  emulation::multiprocessors = 132, emulation::blocks_per_multiprocessor = 2;
  emulation::runs_kernels = false;
  CudaMachine gpu;
  for (const int64_t channels : {1, 64, 1000}) {
    for (const float observe : {0, 1}) {
      QuantizeArgs<float> args{};
      args.tensors.layout = {1'000'000 / channels, channels, 1};
      args.grids = 1;
      args.observe = &observe;
      emulation::launches.clear();
      gpu.Run([&](CudaDevice& device) { Kernels<CudaDevice, float>::Quantize(device, args); });
      std::printf("%ld channels, %s: %zu launch of %u blocks\n", channels,
                  observe ? "observing" : "frozen", emulation::launches.size(),
                  emulation::launches.at(0));
    }
  }
  gpu.Release();
}
#endif

}  // namespace
}  // namespace qdq

int main(int argc, char** argv) {
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) != cudaSuccess || gpus == 0) {
    std::printf("No GPU: nothing was run.\n");
    return 77;
  }
  if (qdq::Test() > 0) return 1;
#ifdef QDQ_EMULATED_CUDA
  qdq::PrintLaunches();
#else
  if (argc > 1 && argv[1] == std::string("--benchmark")) qdq::PrintBenchmark();
#endif
  return 0;
}
