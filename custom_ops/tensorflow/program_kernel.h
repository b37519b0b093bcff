// The TensorFlow kernel of KerasQdqProgram, which only the CPU has.

#ifndef KERAS_QDQ_TENSORFLOW_PROGRAM_KERNEL_H_
#define KERAS_QDQ_TENSORFLOW_PROGRAM_KERNEL_H_

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "kernels/program.h"
#include "tensorflow/arguments.h"
#include "tensorflow/core/framework/op_kernel.h"

namespace qdq {

// Parses a name and its numbers, as in "constant 0.5" or "Mul 3 7". `number` is the line's index.
inline bool ParseLine(std::string_view text, int number, Line* line) {
  const std::vector<std::string_view> words = absl::StrSplit(text, ' ');
  const std::string_view name = words[0];
  const size_t count = words.size() - 1;
  if (name == "tensor" || name == "parameter") {
    line->kind = name == "tensor" ? Line::kTensor : Line::kParameter;
    return count == 0;
  }
  if (name == "constant") {
    line->kind = Line::kConstant;
    for (size_t i = 1; i <= count; ++i) {
      if (!absl::SimpleAtod(words[i], &line->constants.emplace_back())) return false;
    }
    return count > 0;
  }
  for (size_t i = 1; i <= count; ++i) {
    int& operand = line->operands.emplace_back();
    if (!absl::SimpleAtoi(words[i], &operand) || operand < 0 || operand >= number) return false;
  }
  line->kind = name == "row_length" ? Line::kWidth : Line::kInstruction;
  if (line->kind == Line::kWidth) return count == 1;
  const std::vector<Instruction>& all = InstructionsForThisCpu().instructions;
  const auto found = std::find_if(all.begin(), all.end(), [&](auto& i) { return i.name == name; });
  line->instruction = found - all.begin();
  return found != all.end() && found->arity == static_cast<int>(count);
}

inline Array ArrayOf(const tf::Tensor& tensor) {
  const auto sizes = tensor.shape().dim_sizes();
  return {tensor.data(), tensor.dtype() == tf::DT_DOUBLE, {sizes.begin(), sizes.end()}};
}

struct ProgramOp {
  Program program;
  std::vector<int> tensors;  // The positions of the inputs that are not parameters.
  mutable std::shared_ptr<const Plan> last_plan;

  absl::Status Read(tf::OpKernelConstruction* op) {
    std::string text;
    TF_RETURN_IF_ERROR(op->GetAttr("program", &text));
    int inputs = 0;
    for (const std::string_view own : absl::StrSplit(text, '\n')) {
      Line line;
      if (!ParseLine(own, program.size(), &line)) {
        return Invalid("Line ", program.size(), " of the program is not valid: ", own);
      }
      if (line.kind == Line::kTensor) tensors.push_back(inputs);
      inputs += line.kind == Line::kTensor || line.kind == Line::kParameter;
      program.push_back(std::move(line));
    }
    if (inputs == op->num_inputs()) return absl::OkStatus();
    return Invalid("The program takes ", inputs, " inputs. Received: ", op->num_inputs());
  }

  absl::Status Run(tf::OpKernelContext* context, CpuDevice& device) const {
    std::vector<Array> inputs;
    for (int i = 0; i < context->num_inputs(); ++i) inputs.push_back(ArrayOf(context->input(i)));
    std::shared_ptr<const Plan> plan = std::atomic_load(&last_plan);
    if (!plan || !plan->Fits(inputs)) {
      std::atomic_store(&last_plan, plan = std::make_shared<const Plan>(program, inputs));
    }
    if (!plan->error().empty()) {
      std::string shapes;
      for (int i = 0; i < context->num_inputs(); ++i) {
        absl::StrAppend(&shapes, " ", context->input(i).shape().DebugString());
      }
      return Invalid(plan->error(), ". Received shapes:", shapes);
    }
    tf::TensorShape shape;
    TF_RETURN_IF_ERROR(tf::TensorShape::BuildTensorShape(plan->result_shape(), &shape));
    tf::Tensor* result;
    TF_RETURN_IF_ERROR(context->forward_input_or_allocate_output(tensors, 0, shape, &result));
    plan->Run(device, inputs, ArrayOf(*result));
    return absl::OkStatus();
  }
};

}  // namespace qdq

#endif  // KERAS_QDQ_TENSORFLOW_PROGRAM_KERNEL_H_
