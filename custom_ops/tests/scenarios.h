// Runs every kernel, down every path, on any Machine, and compares what two machines got.
//
// A Machine has `void* Allocate(bytes)`, for memory that host and device can both use and that
// lasts until `Release()`, and `Run(f)`, which calls f with a Device and waits for its work.

#ifndef KERAS_QDQ_TESTS_SCENARIOS_H_
#define KERAS_QDQ_TESTS_SCENARIOS_H_

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "kernels/kernels.h"
#include "tests/reference_device.h"

namespace qdq {

struct Case {
  Layout layout;
  Storage storage;
  bool is_double;
  bool in_place;
  int misalignment;  // In elements.
};

// Sizes around every vector width, and layouts on both sides of each device's choice of loop.
inline std::vector<Case> AllCases() {
  std::vector<Layout> layouts = {{0, 3, 1},      {1, 1, 0},     {1, 1, 140'001}, {2, 3, 23'001},
                                 {9'000, 17, 1}, {3, 5, 2'052}, {300, 1280, 1},  {9, 2'101, 1},
                                 {70, 6, 49},    {3, 200, 49},  {50, 7, 3},      {1, 40, 9}};
  for (int64_t n : {1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 81}) {
    layouts.insert(layouts.end(), {{1, 1, n}, {2, 3, n}, {n, 3, 1}, {37, n, 1}});
  }
  std::vector<Case> cases;
  for (const Layout& layout : layouts) {
    const Case types[] = {{layout, Storage::kReal, false, false, 0},
                          {layout, Storage::kReal, false, true, 1},
                          {layout, Storage::kReal, true, true, 0},
                          {layout, Storage::kFloat16, false, true, 0},
                          {layout, Storage::kBfloat16, false, false, 1}};
    if (layout.size() < 100'000) {
      cases.insert(cases.end(), std::begin(types), std::end(types));
    } else {
      cases.push_back(types[cases.size() % std::size(types)]);
    }
  }
  return cases;
}

struct Result {
  std::string name;
  std::vector<double> values;
  double tolerance;  // Of the largest value. Zero unless the order of a sum matters.
};

class HostMemory {
 public:
  void* Allocate(size_t bytes) { return blocks_.emplace_back(new char[bytes]).get(); }
  void Release() { blocks_.clear(); }

 private:
  std::vector<std::unique_ptr<char[]>> blocks_;
};

struct ReferenceMachine : HostMemory {
  using Device = ReferenceDevice;

  template <class F>
  void Run(F f) {
    Device device;
    f(device);
  }
};

template <class Machine, class R>
class Scenario {
 public:
  Scenario(Machine& machine, const Case& c) : machine_(machine), case_(c) {}

  std::vector<Result> Run() {
    for (bool flag : {false, true}) {
      Ranges(/*given=*/flag);
      Quantize(/*affine=*/flag, /*observe=*/false, /*blank=*/false);
      Quantize(/*affine=*/flag, /*observe=*/true, /*blank=*/false);
      Quantize(/*affine=*/flag, /*observe=*/true, /*blank=*/true);
      Gradient(/*affine=*/true, /*live=*/flag);
    }
    Gradient(/*affine=*/false, /*live=*/false);
    Snap();
    Statistics();
    machine_.Release();
    return std::move(results_);
  }

 private:
  using Ops = Kernels<typename Machine::Device, R>;

  double Uniform(double low, double high) { return low + (high - low) * (random_() % 4096) / 4096; }

  template <class T>
  T* Array(int64_t count, double low = 0, double high = 0) {
    T* array = static_cast<T*>(machine_.Allocate(count * sizeof(T)));
    std::generate_n(array, count, [&] { return static_cast<T>(Uniform(low, high)); });
    return array;
  }

  void* Stored(int64_t count, double low, double high, bool odd_values = false) {
    const size_t width = case_.storage == Storage::kReal ? sizeof(R) : 2;
    void* array = static_cast<char*>(machine_.Allocate((count + case_.misalignment) * width)) +
                  case_.misalignment * width;
    const R odd[] = {kNaN<R>, kInfinity<R>, -kInfinity<R>, 0, R{3e-6f}};
    for (int64_t i = 0; i < count; ++i) {
      const bool is_odd = odd_values && random_() % 16 == 0;
      scalar::Write<R>(case_.storage, array, i, is_odd ? odd[random_() % 5] : Uniform(low, high));
    }
    return array;
  }

  Tensors NewTensors(bool odd_values, bool gradient) {
    const int64_t size = case_.layout.size();
    void* x = Stored(size, -4, 4, odd_values);
    void* dy = gradient ? Stored(size, -1, 1) : nullptr;
    void* out = !case_.in_place ? Stored(size, 0, 0) : gradient ? dy : x;
    return {case_.layout, case_.storage, x, dy, out};
  }

  Epilogue<R> NewEpilogue(bool affine) {
    if (!affine) return {};
    return {
        Array<R>(channels(), -1, 1), Array<R>(channels(), -2, 2), nullptr, nullptr, nullptr, 0, 6};
  }

  template <class T>
  void Record(const char* name, const T* array, int64_t count, double tolerance = 0) {
    results_.push_back({name, {array, array + count}, tolerance});
  }

  void Record(const char* name, const Tensors& tensors, double tolerance = 0) {
    Result& result = results_.emplace_back(Result{name, {}, tolerance});
    for (int64_t i = 0; i < tensors.layout.size(); ++i) {
      result.values.push_back(scalar::Read<R>(tensors.storage, tensors.out, i));
    }
  }

  void Ranges(bool given) {
    const RangeArgs args{NewTensors(true, false),
                         {-32, 31, true, given},
                         given,
                         Stored(channels(), -3, 0),
                         Stored(channels(), 0, 3)};
    machine_.Run([&](auto& device) { Ops::QuantizeAndDequantize(device, args); });
    Record("QuantizeAndDequantize", args.tensors);
    if (!given) return;
    const Tensors tensors = NewTensors(true, true);
    machine_.Run([&](auto& device) { Ops::RangeGrad(device, tensors, args.min, args.max); });
    Record("RangeGrad", tensors);
  }

  void Snap() {
    R* scale = Array<R>(channels(), 0.25, 0.25);  // Many ties.
    if (channels() > 1) scale[1] = 0;
    const SnapArgs<R> args{
        NewTensors(true, false), {-8, 7}, scale, Array<R>(channels(), -3, 3), false};
    machine_.Run([&](auto& device) { Ops::Snap(device, args); });
    Record("Snap", args.tensors);
  }

  void Quantize(bool affine, bool observe, bool blank) {
    QuantizeArgs<R> args{};
    args.tensors = NewTensors(true, false);
    args.format = {-128, 127, false, blank};
    args.epilogue = NewEpilogue(affine);
    args.grids = affine ? 1 : channels();
    float* bounds = Array<float>(2 * args.grids, 1, 3);
    for (int64_t g = 0; g < args.grids; ++g) bounds[g] *= -1;
    if (blank) bounds[args.grids - 1] = bounds[2 * args.grids - 1] = 0;
    args.bounds = bounds;
    args.enabled = Array<float>(1, 1, 1);
    args.observe = Array<float>(1, observe, observe);
    args.momentum = 0.75;
    args.new_bounds = Array<float>(2 * args.grids);
    args.scale = Array<float>(args.grids);
    args.zero_point = Array<float>(args.grids);
    machine_.Run([&](auto& device) { Ops::Quantize(device, args); });
    Record("Quantize y", args.tensors);
    Record("Quantize bounds", args.new_bounds, 2 * args.grids);
    Record("Quantize scale", args.scale, args.grids);
    Record("Quantize zero_point", args.zero_point, args.grids);
  }

  void Gradient(bool affine, bool live) {
    SnapGradArgs<R> args{};
    args.tensors = NewTensors(false, true);
    args.format = {-8, 7};
    args.epilogue = NewEpilogue(affine);
    args.grids = affine ? 1 : channels();
    args.scale = Array<R>(args.grids, 0.1, 0.4);
    args.zero_point = Array<R>(args.grids, -3, 3);
    args.masked = true;
    args.d_scale = Array<R>(args.grids);
    args.d_zero_point = Array<R>(args.grids);
    if (affine) {
      args.epilogue.mean = Array<R>(channels(), -1, 1);
      args.epilogue.inverse_variance = Array<R>(channels(), 0.1, 0.3);
      args.epilogue.live = Array<R>(1, live, live);
      args.d_offset = Array<R>(channels());
      args.d_gain = Array<R>(channels());
    }
    machine_.Run([&](auto& device) { Ops::SnapGrad(device, args); });
    const double rounding = case_.storage == Storage::kReal ? kSums : 1.0 / 128;
    Record("SnapGrad dx", args.tensors, live ? rounding : 0);
    Record("SnapGrad d_scale", args.d_scale, args.grids, kSums);
    Record("SnapGrad d_zero_point", args.d_zero_point, args.grids, kSums);
    if (!affine) return;
    Record("SnapGrad d_offset", args.d_offset, channels(), kSums);
    Record("SnapGrad d_gain", args.d_gain, channels(), kSums);
  }

  void Statistics() {
    float* bounds = Array<float>(2 * channels());
    Tensors tensors = NewTensors(true, false);
    machine_.Run([&](auto& device) { Ops::FiniteBounds(device, tensors, bounds); });
    Record("FiniteBounds", bounds, 2 * channels());

    R* moments = Array<R>(2 * channels());
    const float* live = Array<float>(1, 1, 1);
    tensors = NewTensors(false, false);
    tensors.layout = {case_.layout.outer * case_.layout.inner, channels(), 1};
    machine_.Run([&](auto& device) {
      Ops::ChannelMoments(device, tensors, live, moments, moments + channels());
    });
    Record("ChannelMoments", moments, 2 * channels(), kSums);
  }

  int64_t channels() const { return case_.layout.channels; }

  static constexpr double kSums = sizeof(R) == 4 ? 2e-5 : 1e-12;
  Machine& machine_;
  const Case case_;
  std::minstd_rand random_;
  std::vector<Result> results_;
};

template <class Machine>
std::vector<Result> RunCase(Machine& machine, const Case& c) {
  return c.is_double ? Scenario<Machine, double>(machine, c).Run()
                     : Scenario<Machine, float>(machine, c).Run();
}

// Prints the first difference in each result, and returns how many results differ.
inline int Compare(const char* label, const Case& c, const std::vector<Result>& actual,
                   const std::vector<Result>& expected, bool exactly = false) {
  int failures = 0;
  for (size_t r = 0; r < expected.size(); ++r) {
    const std::vector<double>&got = actual[r].values, &wanted = expected[r].values;
    double allowed = 0;
    if (!exactly && expected[r].tolerance > 0) {
      for (double value : wanted) allowed = std::max(allowed, std::fabs(value));
      allowed = std::max(allowed, 1.0) * expected[r].tolerance;
    }
    const auto [a, b] =
        std::mismatch(got.begin(), got.end(), wanted.begin(), [&](double p, double q) {
          return p == q || (std::isnan(p) && std::isnan(q)) || std::fabs(p - q) <= allowed;
        });
    if (a == got.end()) continue;
    ++failures;
    std::printf("FAILED %s: %s on [%ld, %ld, %ld], storage %d: element %td is %.9g, not %.9g\n",
                label, expected[r].name.c_str(), c.layout.outer, c.layout.channels, c.layout.inner,
                static_cast<int>(c.storage), a - got.begin(), *a, *b);
  }
  return failures;
}

}  // namespace qdq

#endif  // KERAS_QDQ_TESTS_SCENARIOS_H_
