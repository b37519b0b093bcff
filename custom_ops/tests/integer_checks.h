// Checks the products and the fused programs against plain integer arithmetic.

#ifndef KERAS_QDQ_TESTS_INTEGER_CHECKS_H_
#define KERAS_QDQ_TESTS_INTEGER_CHECKS_H_

#include <algorithm>
#include <cmath>
#include <random>
#include <string_view>
#include <vector>

#include "kernels/float_product.h"
#include "kernels/product.h"
#include "kernels/program.h"

namespace qdq {

// Each of these functions returns the number of wrong values.

// With `has_only_ends`, every code is the least or the greatest, where a kernel would saturate.
inline int CheckProduct(CpuDevice& device, int64_t rows, int64_t depth, int64_t columns,
                        int left_planes, int right_planes, bool has_only_ends) {
  std::mt19937 random(0);
  const auto steps = [&](int64_t count, int planes, int zero_point) {
    const int half = planes > 1 ? 32768 : 128;
    std::vector<float> values(count);
    for (float& value : values) {
      const int code = has_only_ends ? (random() % 8 ? 2 * half - 1 : 0) : random() % (2 * half);
      value = code - half - zero_point;
    }
    return values;
  };
  const float scale = 1;
  const std::vector<float> a = steps(rows * depth, left_planes, -100);
  const std::vector<float> b = steps(depth * columns, right_planes, 7);
  const Packed layout{depth, columns, right_planes};
  const Scratch<int8_t> packed(columns * layout.BytesPerColumn());
  Pack(device, b.data(), 1, {&scale, false, 7, right_planes}, layout, packed.get());
  std::vector<double> sums(rows * columns);
  const auto left = [&](int64_t, int64_t row, float*) { return a.data() + row * depth; };
  const auto right = [&](int64_t) { return packed.get(); };
  const Coding coding{&scale, false, -100, left_planes};
  Multiply(device, {1, rows, left, coding, right, layout, false, sums.data(), true});

  std::vector<float> in_float(rows * columns);
  MultiplyFloats(device, {a.data(), rows, depth, depth, 1}, {b.data(), depth, columns, columns, 1},
                 in_float.data());
  const bool fits_float = left_planes + right_planes == 2 && depth <= 256;
  int failures = 0;
  for (int64_t i = 0; i < rows * columns; ++i) {
    int64_t sum = 0;
    for (int64_t k = 0; k < depth; ++k) {
      sum += int64_t(a[i / columns * depth + k]) * int64_t(b[k * columns + i % columns]);
    }
    failures += sums[i] != sum || (fits_float && in_float[i] != sum);
  }
  return failures;
}

inline Line LineOf(std::string_view name, std::vector<int> operands) {
  const std::vector<Instruction>& all = InstructionsForThisCpu().instructions;
  const auto found = std::find_if(all.begin(), all.end(), [&](auto& i) { return i.name == name; });
  return {Line::kInstruction, int(found - all.begin()), operands, {}};
}

// Rescales each value by a factor for its column, clips it, looks it up, and adds its row's sum.
inline int CheckProgram(CpuDevice& device, int64_t rows, int64_t width) {
  const std::vector<double> table{5, -2, 7, 1, 9, 4};
  const auto constant = [](std::vector<double> values) {
    return Line{Line::kConstant, 0, {}, values};
  };
  const Program program{{Line::kTensor, 0, {}, {}},
                        {Line::kParameter, 0, {}, {}},
                        constant({0.25}),
                        LineOf("rescale_twice_away", {0, 1, 2}),
                        constant({-300}),
                        constant({400}),
                        LineOf("clip", {3, 4, 5}),
                        constant(table),
                        LineOf("entries_at", {7, 6}),
                        LineOf("Sum", {6}),
                        LineOf("AddV2", {8, 9})};
  std::mt19937 random(0);
  std::vector<float> x(rows * width), y(x.size());
  std::vector<double> factors(width);
  for (float& sum : x) sum = (int(random() % 4001) - 2000) >> random() % 8;
  for (double& factor : factors) factor = (random() % 2 ? 1 << 30 : random() >> 1) * 0x1p-31;
  const std::vector<Array> inputs{{x.data(), false, {rows, width}},
                                  {factors.data(), true, {width}}};
  Plan(program, inputs).Run(device, inputs, {y.data(), false, {rows, width}});

  const auto clipped = [&](int64_t i) {
    const int64_t high = (int64_t(x[i]) * int64_t(factors[i % width] * 0x1p31) + (1 << 30)) >> 31;
    return std::clamp<int64_t>(high < 0 ? -((2 - high) >> 2) : (high + 2) >> 2, -300, 400);
  };
  int failures = 0;
  for (int64_t start = 0; start < rows * width; start += width) {
    int64_t sum = 0;
    for (int64_t i = start; i < start + width; ++i) sum += clipped(i);
    for (int64_t i = start; i < start + width; ++i) {
      failures += y[i] != table[std::clamp<int64_t>(clipped(i), 0, 5)] + sum;
    }
  }
  return failures;
}

inline int CheckIntegerKernels(CpuDevice& device) {
  int failures = 0;
  for (const int64_t size : {1, 3, 8, 17, 33, 130, 600}) {
    for (int planes = 0; planes < 4; ++planes) {
      failures += CheckProduct(device, 5, size, 35, 1 + planes % 2, 1 + planes / 2, planes == 0);
    }
    failures += CheckProduct(device, size, 9, size, 1, 1, false);
    failures += CheckProgram(device, 300, size);
  }
  return failures + CheckProduct(device, 2, 140001, 2, 1, 1, true);
}

}  // namespace qdq

#endif  // KERAS_QDQ_TESTS_INTEGER_CHECKS_H_
