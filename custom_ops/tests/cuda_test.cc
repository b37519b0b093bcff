// Checks every CUDA kernel against the reference. With --benchmark, also prints their bandwidth.
// Exits with 77 if there is no GPU.

#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

#include "kernels/cuda_device.h"
#include "tests/scenarios.h"

namespace qdq {

extern template struct Kernels<CudaDevice, float>;
extern template struct Kernels<CudaDevice, double>;

namespace {

void Check(const char* error) {
  if (!error) return;
  std::printf("CUDA error: %s\n", error);
  std::exit(1);
}

void Check(cudaError_t status) {
  Check(status == cudaSuccess ? nullptr : cudaGetErrorString(status));
}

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
    Check(device.error());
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

void Benchmark(CudaMachine& gpu, const Layout& layout) {
  using Ops = Kernels<CudaDevice, float>;
  const int64_t size = layout.size(), channels = layout.channels;
  const auto array = [&](int64_t count, float value) {
    float* values = static_cast<float*>(gpu.Allocate(count * sizeof(float)));
    for (int64_t i = 0; i < count; ++i) values[i] = value * (1 + i % 97 / 97.0f);
    return values;
  };
  const Tensors tensors{layout, Storage::kReal, array(size, 1), array(size, 1), array(size, 0)};
  const float *low = array(channels, -1), *high = array(channels, 1), *one = array(1, 1);
  float* bounds = array(2 * channels, 1);
  std::fill_n(bounds, channels, 0);
  const IntType format{-128, 127};
  const QuantizeArgs<float> quantize{tensors,
                                     format,
                                     {},
                                     channels,
                                     bounds,
                                     nullptr,
                                     one,
                                     one,
                                     0.9f,
                                     array(2 * channels, 0),
                                     array(channels, 0),
                                     array(channels, 0)};
  const SnapGradArgs<float> gradient{tensors, format,  {},      channels, high,   low,
                                     true,    nullptr, nullptr, nullptr,  nullptr};
  constexpr size_t kScratchBytes = 64 << 20;
  char* const scratch = static_cast<char*>(gpu.Allocate(kScratchBytes));

  // `trips` is how many tensors of this size the operation must read or write.
  const auto time = [&](int trips, auto operation) {
    constexpr int kRepeats = 20;
    std::chrono::steady_clock::time_point start;
    for (int repeat = -3; repeat < kRepeats; ++repeat) {
      if (repeat == 0) {
        Check(cudaDeviceSynchronize());
        start = std::chrono::steady_clock::now();
      }
      CudaDevice device(nullptr, [&, used = size_t{0}](size_t bytes) mutable -> void* {
        used += RoundUp(bytes, 256);
        return used <= kScratchBytes ? scratch + kScratchBytes - used : nullptr;
      });
      operation(device);
      Check(device.out_of_memory() ? "out of scratch memory" : device.error());
    }
    Check(cudaDeviceSynchronize());
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
    std::printf(" %.0f |", 1e-9 * kRepeats * trips * size * sizeof(float) / elapsed.count());
  };
  std::printf("| %ld x %ld x %ld |", layout.outer, channels, layout.inner);
  time(2, [&](auto&) {
    Check(cudaMemcpyAsync(tensors.out, tensors.x, size * sizeof(float), cudaMemcpyDeviceToDevice));
  });
  time(2, [&](auto& d) { Ops::QuantizeAndDequantize(d, {tensors, format, true, low, high}); });
  time(3, [&](auto& d) { Ops::QuantizeAndDequantize(d, {tensors, format, false}); });
  time(2, [&](auto& d) { Ops::Quantize(d, quantize); });
  time(3, [&](auto& d) { Ops::SnapGrad(d, gradient); });
  std::printf("\n");
  gpu.Release();
}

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
#endif
  if (argc > 1 && argv[1] == std::string("--benchmark")) {
    std::printf("| float32, GB/s | copy | given range | found range | observing | gradient |\n");
    std::printf("|---|---|---|---|---|---|\n");
    qdq::CudaMachine gpu;
    const qdq::Layout layouts[] = {{1, 1, 1 << 26},    {1, 1024, 1 << 16}, {1024, 17, 4096},
                                   {1 << 16, 1024, 1}, {1 << 22, 17, 1},   {1 << 24, 3, 1}};
    for (const qdq::Layout& layout : layouts) qdq::Benchmark(gpu, layout);
  }
  return 0;
}
