#include "tests/cuda_benchmark.h"

#include <algorithm>
#include <functional>
#include <random>
#include <utility>
#include <vector>

#include "kernels/scalar.h"
#include "tests/cuda_check.h"

namespace qdq {
namespace {

using Ops = Kernels<CudaDevice, float>;

constexpr int kRounds = 9, kCallsInRound = 10;
constexpr size_t kScratchBytes = 64 << 20;

struct Job {
  const char* name;
  int trips;  // How many tensors it must read or write.
  std::function<void(CudaDevice&)> run;
};

// The tensors of one row of a table, and the jobs on them.
class Workload {
 public:
  Workload(const Layout& layout, Storage storage)
      : width_(storage == Storage::kReal ? 4 : 2),
        bytes_(layout.size() * width_),
        tensors_{layout, storage, Normal(storage), Normal(storage), Allocate(bytes_)},
        scratch_(static_cast<char*>(Allocate(kScratchBytes))) {}

  ~Workload() {
    for (void* block : blocks_) Check(cudaFree(block));
  }

  size_t bytes() const { return bytes_; }

  // The first is the copy.
  std::vector<Job> Jobs() {
    const Tensors t = tensors_;
    const int64_t count = t.layout.channels;
    const IntType format{-128, 127};
    const float *zeros = Filled(count, 0), *ones = Filled(count, 1);
    const Epilogue<float> relu{zeros, nullptr, nullptr, nullptr, nullptr, 0};

    std::vector<float> bounds(2 * count, 3);
    std::fill_n(bounds.begin(), count, -3);
    QuantizeArgs<float> frozen{t, format, relu, count, Upload(bounds), nullptr, ones, zeros, 0.9f};
    frozen.new_bounds = Filled(2 * count, 0);
    frozen.scale = Filled(count, 0), frozen.zero_point = Filled(count, 0);
    QuantizeArgs<float> observing = frozen;
    observing.observe = ones;

    const SnapGradArgs<float> gradient{t, format, relu, count, Filled(count, 0.02f), zeros, true};
    SnapGradArgs<float> with_bias = gradient;
    with_bias.d_offset = Filled(count, 0);

    const RangeArgs given{t, format, true, nullptr, nullptr, -3, 3}, found{t, format, false};
    const auto copy = [t, bytes = bytes_](CudaDevice&) {
      Check(cudaMemcpyAsync(t.out, t.x, bytes, cudaMemcpyDeviceToDevice));
    };
    return {{"Copy", 2, copy},
            {"Given range", 2, [=](CudaDevice& d) { Ops::QuantizeAndDequantize(d, given); }},
            {"Found range", 3, [=](CudaDevice& d) { Ops::QuantizeAndDequantize(d, found); }},
            {"Frozen", 2, [=](CudaDevice& d) { Ops::Quantize(d, frozen); }},
            {"Observing", 2, [=](CudaDevice& d) { Ops::Quantize(d, observing); }},
            {"Gradient", 3, [=](CudaDevice& d) { Ops::SnapGrad(d, gradient); }},
            {"With the bias's", 3, [=](CudaDevice& d) { Ops::SnapGrad(d, with_bias); }}};
  }

  // The median of each job's calls. The jobs take turns.
  std::vector<double> Seconds(const std::vector<Job>& jobs) {
    std::vector<std::vector<double>> times(jobs.size());
    for (int round = 0; round < kRounds; ++round) {
      for (size_t j = 0; j < jobs.size(); ++j) times[j].push_back(SecondsPerCall(jobs[j]));
    }
    std::vector<double> medians;
    for (std::vector<double>& own : times) {
      std::sort(own.begin(), own.end());
      medians.push_back(own[kRounds / 2]);
    }
    return medians;
  }

 private:
  double SecondsPerCall(const Job& job) {
    cudaEvent_t start, stop;
    Check(cudaEventCreate(&start));
    Check(cudaEventCreate(&stop));
    for (int call = -1; call < kCallsInRound; ++call) {
      if (call == 0) Check(cudaEventRecord(start));
      CudaDevice device(nullptr, [this, used = size_t{0}](size_t bytes) mutable -> void* {
        used += RoundUp(bytes, 256);
        return used <= kScratchBytes ? scratch_ + kScratchBytes - used : nullptr;
      });
      job.run(device);
      Check(device);
    }
    Check(cudaEventRecord(stop));
    Check(cudaEventSynchronize(stop));
    float milliseconds;
    Check(cudaEventElapsedTime(&milliseconds, start, stop));
    Check(cudaEventDestroy(start));
    Check(cudaEventDestroy(stop));
    return 1e-3 * milliseconds / kCallsInRound;
  }

  void* Allocate(size_t bytes) {
    Check(cudaMalloc(&blocks_.emplace_back(), bytes));
    return blocks_.back();
  }

  float* Upload(const std::vector<float>& values) {
    void* array = Allocate(values.size() * sizeof(float));
    Check(cudaMemcpy(array, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
    return static_cast<float*>(array);
  }

  float* Filled(int64_t count, float value) { return Upload(std::vector<float>(count, value)); }

  // A tensor that repeats a million random values.
  void* Normal(Storage storage) {
    std::vector<char> tile(width_ << 20);
    std::normal_distribution<float> normal;
    for (int64_t i = 0; i < 1 << 20; ++i) scalar::Write(storage, tile.data(), i, normal(random_));
    char* tensor = static_cast<char*>(Allocate(bytes_));
    for (size_t done = 0; done < bytes_; done += tile.size()) {
      const size_t bytes = std::min(tile.size(), bytes_ - done);
      Check(cudaMemcpy(tensor + done, tile.data(), bytes, cudaMemcpyHostToDevice));
    }
    return tensor;
  }

  std::vector<void*> blocks_;
  std::minstd_rand random_;
  const size_t width_, bytes_;
  const Tensors tensors_;
  char* const scratch_;
};

enum class Unit { kShareOfCopy, kMicroseconds };

void PrintTable(const char* title, Unit unit, const std::vector<std::pair<Layout, Storage>>& rows) {
  for (const auto& row : rows) {
    const auto& [layout, storage] = row;
    Workload workload(layout, storage);
    const std::vector<Job> jobs = workload.Jobs();
    if (&row == &rows.front()) {
      std::printf("\n| %s |", title);
      for (const Job& job : jobs) std::printf(" %s |", job.name);
      std::printf("\n|---|");
      for (size_t j = 0; j < jobs.size(); ++j) std::printf("--:|");
      std::printf("\n");
    }
    const char* types[] = {"float32", "float16", "bfloat16"};
    std::printf("| %s, %ld x %ld x %ld |", types[static_cast<int>(storage)], layout.outer,
                layout.channels, layout.inner);
    const std::vector<double> seconds = workload.Seconds(jobs);
    const auto bandwidth = [&](size_t j) { return jobs[j].trips * workload.bytes() / seconds[j]; };
    for (size_t j = 0; j < jobs.size(); ++j) {
      if (unit == Unit::kMicroseconds) {
        std::printf(" %.1f |", 1e6 * seconds[j]);
      } else if (j == 0) {
        std::printf(" %.0f GB/s |", 1e-9 * bandwidth(j));
      } else {
        std::printf(" %.0f%% |", 100 * bandwidth(j) / bandwidth(0));
      }
    }
    std::printf("\n");
  }
}

}  // namespace

void PrintBenchmark() {
  cudaDeviceProp gpu;
  Check(cudaGetDeviceProperties(&gpu, 0));
  std::printf("%s\n", gpu.name);
  PrintTable("Bandwidth", Unit::kShareOfCopy,
             {{{1, 1, 1 << 26}, Storage::kReal},
              {{1, 1024, 1 << 16}, Storage::kReal},
              {{1024, 17, 4096}, Storage::kReal},
              {{1 << 16, 1024, 1}, Storage::kReal},
              {{1 << 22, 17, 1}, Storage::kReal},
              {{1 << 24, 3, 1}, Storage::kReal},
              {{1024, 1024, 49}, Storage::kReal},
              {{1, 1, 1 << 27}, Storage::kFloat16},
              {{1 << 17, 1024, 1}, Storage::kFloat16},
              {{1, 1, 1 << 27}, Storage::kBfloat16},
              {{1 << 17, 1024, 1}, Storage::kBfloat16}});
  PrintTable("Microseconds", Unit::kMicroseconds,
             {{{1, 1, 1 << 10}, Storage::kReal},
              {{1, 1, 1 << 20}, Storage::kReal},
              {{1 << 10, 1024, 1}, Storage::kReal},
              {{1 << 17, 64, 1}, Storage::kReal}});
}

}  // namespace qdq
