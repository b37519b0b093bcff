#include "kernels/program.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <string_view>
#include <utility>

namespace qdq {
namespace {

// A few registers of this many doubles fit into the first-level cache.
constexpr int64_t kBlockSize = 512;

int64_t WidthOf(const std::vector<int64_t>& shape) { return shape.empty() ? 1 : shape.back(); }

int64_t RowsOf(const std::vector<int64_t>& shape) {
  const auto end = shape.end() - !shape.empty();
  return std::accumulate(shape.begin(), end, int64_t{1}, std::multiplies());
}

std::string_view BytesOf(const Array& array) {
  const size_t count = RowsOf(array.shape) * WidthOf(array.shape);
  return {static_cast<const char*>(array.data), count * (array.is_double ? 8 : 4)};
}

// Returns the row of a tensor of `shape` that becomes `row` when it is broadcast to `whole`.
int64_t SourceRow(int64_t row, const std::vector<int64_t>& shape,
                  const std::vector<int64_t>& whole) {
  int64_t source = 0, stride = 1;
  for (size_t from_end = 2; from_end <= shape.size(); ++from_end) {
    const int64_t size = shape.end()[-from_end], whole_size = whole.end()[-from_end];
    if (size > 1) source += row % whole_size * stride;
    row /= whole_size;
    stride *= size;
  }
  return source;
}

}  // namespace

Plan::Plan(const Program& program, const std::vector<Array>& inputs)
    : program_(program), values_(program.size()) {
  for (size_t n = 0; n < program.size(); ++n) {
    const Line::Kind kind = program[n].kind;
    if (kind != Line::kTensor && kind != Line::kParameter) continue;
    const Array& input = inputs[values_[n].input = inputs_.size()];
    inputs_.push_back({input.shape, std::string(kind == Line::kParameter ? BytesOf(input) : "")});
  }
  BroadcastShapes();
  for (size_t n = 0; n < program.size(); ++n) FindExtent(program[n], values_[n]);
  FindResultShape();
  if (!error_.empty()) return;

  ComputeFixedValues(inputs);
  if (values_.back().extent == kFixed) return;
  // If nothing depends on where rows end, flatten them, so that blocks get the best size.
  if (!needs_rows_) rows_ *= std::exchange(width_, 1);
  const int64_t width = std::max<int64_t>(width_, 1);
  rows_per_block_ = std::max<int64_t>(1, std::min(kBlockSize / width, rows_));
  register_size_ = RoundUp(rows_per_block_ * width, kChunk);
  ListSteps();
}

bool Plan::Fits(const std::vector<Array>& inputs) const {
  const auto is_same = [](const Input& old, const Array& input) {
    return old.shape == input.shape && (old.bytes.empty() || old.bytes == BytesOf(input));
  };
  return std::equal(inputs_.begin(), inputs_.end(), inputs.begin(), is_same);
}

void Plan::BroadcastShapes() {
  for (size_t n = 0; n < program_.size(); ++n) {
    if (program_[n].kind != Line::kTensor) continue;
    const std::vector<int64_t>& own = inputs_[values_[n].input].shape;
    if (own.size() > shape_.size()) shape_.insert(shape_.begin(), own.size() - shape_.size(), 1);
    for (size_t from_end = 1; from_end <= own.size(); ++from_end) {
      int64_t &size = shape_.end()[-from_end], own_size = own.end()[-from_end];
      if (size == 1) size = own_size;
      if (own_size != 1 && own_size != size) error_ = "The tensors' shapes do not broadcast";
    }
  }
  rows_ = RowsOf(shape_);
  width_ = WidthOf(shape_);
}

void Plan::FindExtent(const Line& line, Value& value) {
  if (line.kind == Line::kTensor) {
    value.extent = WidthOf(inputs_[value.input].shape) == width_ ? kPerElement : kPerRow;
    needs_rows_ |= value.extent == kPerRow || RowsOf(inputs_[value.input].shape) != rows_;
  } else if (line.kind == Line::kParameter) {
    value.length = WidthOf(inputs_[value.input].shape);
    if (inputs_[value.input].shape.size() > 1 || value.length == 0) {
      error_ = "A parameter must be a scalar, or a vector that is not empty";
    }
  } else if (line.kind == Line::kConstant) {
    value.length = line.constants.size();
  }
  if (line.kind != Line::kInstruction) return;

  const Instruction::Kind kind = loops_.instructions[line.instruction].kind;
  const Extent first = values_[line.operands[0]].extent;
  if (kind == Instruction::kReduce) {
    value.extent = kPerRow;
    needs_rows_ = true;
    if (first == kFixed) error_ = "Only a tensor can be reduced";
    return;
  }
  if (kind == Instruction::kGather && first != kFixed) error_ = "A table must not be a tensor";
  for (size_t i = kind == Instruction::kGather; i < line.operands.size(); ++i) {
    const Value& operand = values_[line.operands[i]];
    value.extent = std::max(value.extent, operand.extent);
    if (operand.extent != kFixed || operand.length == 1) continue;
    if (value.length != 1 && value.length != operand.length) error_ = "Two vectors differ in size";
    value.length = operand.length;
  }
  if (value.extent == kFixed || value.length == 1) return;
  value.extent = kPerElement;
  needs_rows_ = true;
  if (value.length != width_) error_ = "A vector must have one entry for each column";
}

void Plan::FindResultShape() {
  const Value& result = values_.back();
  if (result.extent == kFixed) {
    result_shape_.assign(result.length > 1, result.length);
    return;
  }
  result_shape_ = shape_;
  if (result.extent == kPerRow && !shape_.empty()) result_shape_.back() = 1;
}

void Plan::ComputeFixedValues(const std::vector<Array>& inputs) {
  const auto room = [](const Value& value) {
    return value.extent == kFixed ? RoundUp(value.length, kChunk) : 0;
  };
  int64_t total = 0;
  for (const Value& value : values_) total += room(value);
  double* memory = memory_.emplace_back(total).get();

  for (size_t n = 0; n < program_.size(); ++n) {
    const Line& line = program_[n];
    Value& value = values_[n];
    if (value.extent != kFixed) continue;
    double* out = value.fixed = std::exchange(memory, memory + room(value));
    if (line.kind == Line::kParameter) {
      Load(inputs[value.input], 0, value.length, out);
    } else if (line.kind == Line::kConstant) {
      std::copy(line.constants.begin(), line.constants.end(), out);
    } else if (line.kind == Line::kWidth) {
      *out = values_[line.operands[0]].extent == kPerElement ? width_ : 1;
    } else {
      Operand operands[3];
      for (size_t i = 0; i < line.operands.size(); ++i) {
        const Value& operand = values_[line.operands[i]];
        operands[i] = {operand.fixed, operand.length == 1 ? 0 : kChunk};
      }
      const int64_t table_size = values_[line.operands[0]].length;
      loops_.instructions[line.instruction].loop(operands, out, room(value), table_size);
      continue;
    }
    std::fill(out + value.length, out + room(value), *out);
  }
}

// Returns the line that supplies the value of line `number`. It skips each SelectV2 whose condition
// is a fixed scalar, so that the other branch is never computed.
int Plan::Chosen(int number) const {
  const Line& line = program_[number];
  if (line.kind != Line::kInstruction || values_[number].extent == kFixed ||
      loops_.instructions[line.instruction].name != "SelectV2") {
    return number;
  }
  const Value& condition = values_[line.operands[0]];
  if (condition.extent != kFixed || condition.length > 1) return number;
  const int side = line.operands[*condition.fixed != 0 ? 1 : 2];
  return values_[side].extent == values_[number].extent ? Chosen(side) : number;
}

// Lists the work for each block, and allocates registers, going backwards from the result. A value
// gets its register at its last use, and frees it where it is computed. A value that has no
// register at that point is unused.
void Plan::ListSteps() {
  std::vector<int> free;
  const auto take = [&] {
    if (free.empty()) return register_count_++;
    const int slot = free.back();
    free.pop_back();
    return slot;
  };
  const auto slot_of = [&](Value& value) {
    return value.slot < 0 ? value.slot = take() : value.slot;
  };

  const int last = Chosen(program_.size() - 1);
  slot_of(values_[last]);
  for (int n = last; n >= 0; --n) {
    const Line& line = program_[n];
    const Value& value = values_[n];
    if (value.slot < 0) continue;
    Step step{value.input, nullptr, value.extent, 0, value.slot};
    std::vector<Step> spreads;
    for (size_t i = 0; i < line.operands.size(); ++i) {
      const Instruction& instruction = loops_.instructions[line.instruction];
      Value& operand = values_[Chosen(line.operands[i])];
      step.loop = instruction.loop;
      if (instruction.kind == Instruction::kGather && i == 0) {
        step.operands[i] = {operand.fixed, 0};
        step.width = operand.length;
      } else if (operand.extent == kFixed) {
        step.operands[i] = FixedOperand(operand);
      } else if (operand.extent < value.extent) {
        step.slots[i] = take();
        spreads.push_back({-1, loops_.spread, kPerRow, width_, step.slots[i]});
        spreads.back().slots[0] = slot_of(operand);
      } else {
        step.slots[i] = slot_of(operand);
      }
      if (instruction.kind == Instruction::kReduce) {
        step.width = operand.extent == kPerElement ? width_ : 1;
      }
    }
    steps_.push_back(step);
    free.push_back(step.out);
    for (const Step& spread : spreads) {
      steps_.push_back(spread);
      free.push_back(spread.out);
    }
  }
  std::reverse(steps_.begin(), steps_.end());
}

// Returns the operand for a fixed value. A vector is repeated for each row of a block.
Operand Plan::FixedOperand(const Value& value) {
  if (value.length == 1) return {value.fixed, 0};
  if (rows_per_block_ == 1) return {value.fixed, kChunk};
  double* repeated = memory_.emplace_back(register_size_).get();
  for (int64_t row = 0; row < rows_per_block_; ++row) {
    std::copy_n(value.fixed, width_, repeated + row * width_);
  }
  return {repeated, kChunk};
}

void Plan::Run(CpuDevice& device, const std::vector<Array>& inputs, const Array& result) const {
  if (const Value& last = values_.back(); last.extent == kFixed) {
    return Store(last.fixed, result, 0, last.length);
  }
  const int64_t effort = rows_ * width_ * steps_.size() / 4;
  device.Share(CeilDiv(rows_, rows_per_block_), effort, [&](int64_t begin, int64_t end) {
    const Scratch<double> registers(register_count_ * register_size_);
    for (int64_t block = begin; block < end; ++block) {
      RunBlock(block * rows_per_block_, registers.get(), inputs, result);
    }
  });
}

void Plan::RunBlock(int64_t first_row, double* registers, const std::vector<Array>& inputs,
                    const Array& result) const {
  const int64_t rows = std::min(rows_per_block_, rows_ - first_row);
  const auto at = [&](int slot) { return registers + slot * register_size_; };
  for (const Step& step : steps_) {
    if (step.input >= 0) {
      LoadRows(step, inputs[step.input], first_row, at(step.out));
      continue;
    }
    Operand operands[3];
    for (int i = 0; i < 3; ++i) {
      operands[i] = step.slots[i] < 0 ? step.operands[i] : Operand{at(step.slots[i]), kChunk};
    }
    step.loop(operands, at(step.out), step.extent == kPerRow ? rows : rows * width_, step.width);
  }
  const int64_t width = values_.back().extent == kPerRow ? 1 : width_;
  Store(at(steps_.back().out), result, first_row * width, rows * width);
}

void Plan::LoadRows(const Step& step, const Array& input, int64_t first_row, double* out) const {
  const int64_t rows = std::min(rows_per_block_, rows_ - first_row);
  const int64_t width = step.extent == kPerRow ? 1 : width_;
  if (!needs_rows_ || RowsOf(input.shape) == rows_) {
    return Load(input, first_row * width, rows * width, out);
  }
  for (int64_t row = 0; row < rows; ++row) {
    Load(input, SourceRow(first_row + row, input.shape, shape_) * width, width, out + row * width);
  }
}

void Plan::Load(const Array& array, int64_t start, int64_t count, double* out) const {
  if (array.is_double) {
    std::copy_n(static_cast<const double*>(array.data) + start, count, out);
  } else {
    loops_.widen(static_cast<const float*>(array.data) + start, out, count);
  }
}

void Plan::Store(const double* values, const Array& array, int64_t start, int64_t count) const {
  if (array.is_double) {
    std::copy_n(values, count, static_cast<double*>(array.data) + start);
  } else {
    loops_.narrow(values, static_cast<float*>(array.data) + start, count);
  }
}

}  // namespace qdq
