// Runs a chain of arithmetic on tensors in one pass over memory. On the CPU only.
//
// keras_qdq/ops/_fusion.py writes the programs, one for each kind of layer on each target. All
// tensors broadcast against one another, and are seen as rows along their last axis. Values that
// depend only on the parameters, such as a multiplier from three scales, are computed once. The
// rest runs on a few rows at a time, which stay in the cache from one instruction to the next.

#ifndef KERAS_QDQ_KERNELS_PROGRAM_H_
#define KERAS_QDQ_KERNELS_PROGRAM_H_

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "kernels/cpu_device.h"
#include "kernels/instructions.h"

namespace qdq {

// Each line defines one value, and the last one is the result.
struct Line {
  enum Kind {
    kTensor,       // The next input, which may be large.
    kParameter,    // The next input, which is a scalar, or a vector with an entry for each column.
    kConstant,     // A scalar, or a table.
    kWidth,        // The length of its operand's rows.
    kInstruction,  // A function of its operands.
  };
  Kind kind;
  int instruction = 0;        // The position in `InstructionSet::instructions`.
  std::vector<int> operands;  // The numbers of earlier lines.
  std::vector<double> constants;
};

using Program = std::vector<Line>;

// An array of floats or of doubles.
struct Array {
  void* data;
  bool is_double;
  std::vector<int64_t> shape;
};

// How to run a program on tensors of certain shapes, with certain values of the parameters.
class Plan {
 public:
  // There must be one input for each line that takes one.
  Plan(const Program& program, const std::vector<Array>& inputs);

  // Empty, unless the shapes of the inputs are incompatible. A plan with an error cannot be run.
  const std::string& error() const { return error_; }
  const std::vector<int64_t>& result_shape() const { return result_shape_; }
  // Whether these inputs would get the same plan. From batch to batch, they usually do.
  bool Fits(const std::vector<Array>& inputs) const;
  // `result` may be the memory of an input that has its shape.
  void Run(CpuDevice& device, const std::vector<Array>& inputs, const Array& result) const;

 private:
  // How many numbers a value has: the same few for all rows, one per row, or one per element.
  enum Extent { kFixed, kPerRow, kPerElement };

  struct Value {
    Extent extent = kFixed;
    int64_t length = 1;  // The length of a fixed value.
    int input = -1;
    double* fixed = nullptr;
    int slot = -1;  // The register of a value that is not fixed.
  };

  // One action that runs for each block of rows: it loads an input, or runs a loop.
  struct Step {
    int input;
    Loop loop;
    Extent extent;
    int64_t width;
    int out;
    // An operand is in a register, or else in `operands`.
    int slots[3] = {-1, -1, -1};
    Operand operands[3] = {};
  };

  struct Input {
    std::vector<int64_t> shape;
    std::string bytes;  // The contents, if the input is a parameter.
  };

  void BroadcastShapes();
  void FindExtent(const Line& line, Value& value);
  void FindResultShape();
  void ComputeFixedValues(const std::vector<Array>& inputs);
  int Chosen(int number) const;
  void ListSteps();
  Operand FixedOperand(const Value& value);
  void RunBlock(int64_t first_row, double* registers, const std::vector<Array>& inputs,
                const Array& result) const;
  void LoadRows(const Step& step, const Array& input, int64_t first_row, double* out) const;
  void Load(const Array& array, int64_t start, int64_t count, double* out) const;
  void Store(const double* values, const Array& array, int64_t start, int64_t count) const;

  const Program& program_;
  const InstructionSet& loops_ = InstructionsForThisCpu();
  std::vector<Input> inputs_;
  std::vector<Value> values_;
  std::vector<Step> steps_;
  std::list<Scratch<double>> memory_;  // Storage for the fixed values.
  std::vector<int64_t> shape_;         // The shape that all tensors broadcast to.
  std::vector<int64_t> result_shape_;
  int64_t rows_ = 1, width_ = 1, rows_per_block_ = 1, register_size_ = 0;
  int register_count_ = 0;
  bool needs_rows_ = false;  // Whether anything depends on where a row ends.
  std::string error_;
};

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_PROGRAM_H_
