// Checks the CPU kernels against the reference, on every instruction set that this machine has.

#include <cstdio>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "hwy/targets.h"
#include "kernels/cpu_device.h"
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

// Those that this CPU supports and that cpu_loops.cc was compiled for.
std::map<std::string, int64_t> Targets() {
  std::map<std::string, int64_t> targets;
  for (int64_t left = hwy::SupportedTargets(); left != 0; left &= left - 1) {
    const int64_t target = left & -left;
    hwy::SetSupportedTargetsForTest(target);
    if (SimdTarget() == std::string(hwy::TargetName(target))) targets[SimdTarget()] = target;
  }
  return targets;
}

int Main() {
  const auto targets = Targets();
  ReferenceMachine reference;
  CpuMachine one(1), two(2);
  int failures = 0;
  for (const Case& c : AllCases()) {
    const auto expected = RunCase(reference, c);
    for (const auto& [name, target] : targets) {
      hwy::SetSupportedTargetsForTest(target);
      const auto alone = RunCase(one, c);
      failures += Compare(name.c_str(), c, alone, expected);
      failures += Compare("two threads", c, RunCase(two, c), alone, /*exactly=*/true);
    }
  }
  for (const auto& [name, target] : targets) std::printf("target %s\n", name.c_str());
  std::printf("%zu cases, %d failures\n", AllCases().size(), failures);
  return failures > 0 || two.helpers_used == 0;
}

}  // namespace
}  // namespace qdq

int main() { return qdq::Main(); }
