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
#include "tests/integer_checks.h"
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
    const bool has_vnni = target == HWY_AVX3_DL;  // Only the integer product is compiled for it.
    if (has_vnni || SimdTarget() == std::string(hwy::TargetName(target)))
      targets[hwy::TargetName(target)] = target;
  }
  return targets;
}
#endif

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
    for (CpuMachine* machine : {&one, &two}) {
      machine->Run([&](CpuDevice& device) { failures += CheckIntegerKernels(device); });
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
