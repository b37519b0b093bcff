// Checks the CPU kernels against the reference, on every instruction set that this machine has.

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>
#include <random>
#include <string>
#include <thread>
#include <vector>

#include "hwy/targets.h"
#include "kernels/cpu_device.h"
#include "kernels/look_up.h"
#include "kernels/rescale.h"
#include "tests/scenarios.h"

namespace qdq {

extern template struct Kernels<CpuDevice, float>;
extern template struct Kernels<CpuDevice, double>;

namespace {

struct CpuMachine : HostMemory {
  using Device = CpuDevice;

  explicit CpuMachine(int threads) : threads(threads) {}

  template <class F>
  void Run(F f) {
    std::vector<std::thread> helpers;
    Device device(threads, [&](std::function<void()> work) { helpers.emplace_back(work); });
    f(device);
    for (std::thread& helper : helpers) helper.join();
    helpers_used += helpers.size();
  }

  int threads;
  size_t helpers_used = 0;
};

#ifdef HWY_COMPILE_ONLY_STATIC  // Then there is one target, and no need for Highway's library.
std::map<std::string, int64_t> Targets() { return {{SimdTarget(), 0}}; }
void Choose(int64_t) {}
#else
void Choose(int64_t target) { hwy::SetSupportedTargetsForTest(target); }

// Those that this CPU supports and that cpu_loops.cc was compiled for.
std::map<std::string, int64_t> Targets() {
  std::map<std::string, int64_t> targets;
  for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    const int64_t target = left & -left;
    Choose(target);
    if (SimdTarget() == std::string(hwy::TargetName(target))) targets[SimdTarget()] = target;
  }
  return targets;
}
#endif

// The same in integers, for a multiplier of `fraction / 2^31` and a shift of `2^-bits`.
int64_t RescaledOnDevice(Rounding rounding, int64_t sum, int64_t fraction, int bits) {
  if (rounding == Rounding::kFloat) return std::lrint(float(sum) * float(fraction * 0x1p-31));
  const int64_t high = (sum * fraction + (1 << 30)) >> 31, half = (1 << bits) / 2;
  return rounding == Rounding::kTwiceAway && high < 0 ? -((half - high) >> bits)
                                                      : (high + half) >> bits;
}

// At widths around that of a vector, with a short last row. Returns the number of wrong values.
template <class T>
int CheckRescale(Rounding rounding) {
  std::mt19937 random(0);
  int failures = 0;
  for (int width = 1; width < 20; ++width) {
    std::vector<double> offset(width), multiplier(width), shift(width);
    for (int c = 0; c < width; ++c) {
      offset[c] = c - 9, shift[c] = std::ldexp(1, -(c % 4));
      multiplier[c] = (c % 2 ? 1 << 30 : random() >> 1) * 0x1p-31;  // One half makes ties.
    }
    std::vector<T> x(40 * width - 1), y(x.size());
    for (T& sum : x) sum = int(random() % 2001) - 1000;
    Rescale({rounding, width, offset.data(), multiplier.data(), shift.data(), -300, 400, 2},
            x.data(), y.data(), x.size());
    for (size_t i = 0; i < x.size(); ++i) {
      const int c = i % width;
      const int64_t z = RescaledOnDevice(rounding, x[i] + offset[c], multiplier[c] * 0x1p31, c % 4);
      failures += y[i] != 2 * std::clamp<int64_t>(z, -300, 400);
    }
  }
  return failures;
}

// Every point and some beyond the ends, at sizes around that of a vector.
int CheckLookUp() {
  const std::vector<float> entries{7, -1, 4, 9, 2};
  int failures = 0;
  for (int size = 1; size < 40; ++size) {
    std::vector<float> x(size), y(size);
    for (int i = 0; i < size; ++i) x[i] = i == 3 ? NAN : (i % 9 - 4) * 0.3f;
    LookUp({entries.data(), 5, 0.3f, -2}, x.data(), y.data(), size);
    for (int i = 0; i < size; ++i) {
      failures += i == 3 ? !std::isnan(y[i]) : y[i] != entries[std::clamp(i % 9 - 2, 0, 4)];
    }
  }
  return failures;
}

int Main() {
  const auto targets = Targets();
  ReferenceMachine reference;
  CpuMachine one(1), two(2);
  int failures = 0;
  for (const Case& c : AllCases()) {
    const auto expected = RunCase(reference, c);
    for (const auto& [name, target] : targets) {
      Choose(target);
      const auto alone = RunCase(one, c);
      failures += Compare(name.c_str(), c, alone, expected);
      failures += Compare("two threads", c, RunCase(two, c), alone, /*exactly=*/true);
    }
  }
  for (const auto& [name, target] : targets) {
    Choose(target);
    for (const Rounding rounding : {Rounding::kFloat, Rounding::kTwiceAway, Rounding::kTwiceUp}) {
      failures += CheckRescale<float>(rounding) + CheckRescale<double>(rounding);
    }
    failures += CheckLookUp();
    std::printf("target %s\n", name.c_str());
  }
  std::printf("%zu cases, %d failures\n", AllCases().size(), failures);
  return failures > 0 || two.helpers_used == 0;
}

}  // namespace
}  // namespace qdq

int main() { return qdq::Main(); }
