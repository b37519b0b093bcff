// The instructions of a fused program (see program.h). Each is a loop over doubles.
//
// An instruction is named after the TensorFlow op, or the function in keras_qdq/ops, whose results
// it reproduces. Integers are held in doubles, since few instruction sets can multiply and shift
// 64-bit lanes. True is 1, and false is 0.

#ifndef KERAS_QDQ_KERNELS_INSTRUCTIONS_H_
#define KERAS_QDQ_KERNELS_INSTRUCTIONS_H_

#include <cstdint>
#include <string_view>
#include <vector>

namespace qdq {

// A loop works on this many values at once, so the size of every array is a multiple of it.
constexpr int64_t kChunk = 16;

struct Operand {
  const double* values;
  // The distance between chunks. It is 0 for a scalar, which is stored as one chunk of copies.
  int64_t stride;
};

// Writes `count` results. `width` is the length of each row to reduce, or the length of a table.
using Loop = void (*)(const Operand* operands, double* out, int64_t count, int64_t width);

struct Instruction {
  enum Kind {
    kMap,     // Takes one value of each operand.
    kGather,  // Takes a table, and one index.
    kReduce,  // Takes a row.
  };
  std::string_view name;
  int arity;
  Kind kind;
  Loop loop;
};

// The loops for one instruction set. The instructions are in the same order for all of them.
struct InstructionSet {
  std::vector<Instruction> instructions;
  void (*widen)(const float* x, double* out, int64_t count);
  void (*narrow)(const double* x, float* out, int64_t count);
  // Repeats each of `count` values `width` times.
  Loop spread;
};

const InstructionSet& InstructionsForThisCpu();

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_INSTRUCTIONS_H_
