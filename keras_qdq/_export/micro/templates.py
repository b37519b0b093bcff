"""The text of the C source and of its header, with fields that `firmware.py` fills."""

HEADER = """{banner}
{guard}

#include <stdint.h>
#include <string.h>

/* For a tensor with a scale: real = (integer - ZERO_POINT) * SCALE. */
{macros}

{arena}

#ifdef __cplusplus
extern "C" {{
#endif

/* The model. To put it into a linker section of your own, compile its source with a definition
   such as -D{MACRO}_SECTION='".model"'. A golden array has one row per test run, which holds a
   random input or the expected output. */
{declarations}

#ifdef __cplusplus
}}
{kernels}
/* Adds the model's ops to a tflite::MicroMutableOpResolver<{MACRO}_OP_COUNT>. Returns whether all
   of them were added. */
template <class Resolver>
inline bool {name}_register_ops(Resolver& resolver) {{
  (void)resolver;
  return {calls};
}}
{stream}{layer_check}#endif

#endif
"""

STREAM = """
/* The state of one stream. It lies outside the arena, where inputs and outputs may overlap. */
struct {name}_stream {{
  {members}

  {name}_stream() {{ Reset(); }}

  void Reset() {{
    {resets}
  }}

  /* Runs one time step on the interpreter's current input. Returns whether it succeeded. */
  template <class Interpreter>
  bool Step(Interpreter& interpreter) {{
    {loads}
    if (interpreter.Invoke() != 0) return false;
    {stores}
    return true;
  }}
}};
"""

SOURCE = """{banner}
#include <math.h>
#include <stdalign.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

{declarations}

alignas(16)
#ifdef {MACRO}_SECTION
__attribute__((section({MACRO}_SECTION)))
#endif
{definitions}

#ifdef __cplusplus
}}
#endif
"""

ARENA_BY_BUILD = """\
/* Define CMSIS_NN if your TFLite Micro is built with CMSIS-NN. Otherwise the arena is sized to suit
   both CMSIS-NN and the reference kernels. */
#if UINTPTR_MAX > 0xFFFFFFFFu
#define {MACRO}_ARENA_BYTES {anywhere}
#elif defined(__ARM_FEATURE_MVE) && defined(CMSIS_NN)
#define {MACRO}_ARENA_BYTES {helium}
#elif defined(__ARM_FEATURE_MVE)
#define {MACRO}_ARENA_BYTES {helium_or_reference}
#elif defined(CMSIS_NN)
#define {MACRO}_ARENA_BYTES {cmsis_nn}
#else
#define {MACRO}_ARENA_BYTES {cmsis_nn_or_reference}
#endif"""

ARENA_FOR_NPU = """#define {MACRO}_ARENA_BYTES {arena}
/* If this is not 0, pass `ethosu_init` a fast memory of at least this size, outside the arena. */
#define {MACRO}_NPU_CACHE_BYTES {cache}"""

TYPED_KERNELS = """
/* CMSIS-NN has a kernel for each type. Naming one keeps the others out of the firmware. */
#ifdef CMSIS_NN
#include "tensorflow/lite/micro/micro_mutable_op_resolver.h"
#define {MACRO}_KERNEL(name) tflite::Register_##name()
#else
#define {MACRO}_KERNEL(name)
#endif
"""

SOFTMAX = """
#include "tensorflow/lite/kernels/internal/reference/softmax.h"
#include "tensorflow/lite/micro/kernels/kernel_util.h"
#include "tensorflow/lite/micro/kernels/softmax.h"

/* CMSIS-NN's 16-bit softmax doubles a row whose sum rounds up to a power of two. This kernel runs
   every 16-bit softmax with the reference code instead. */
inline TFLMRegistration {name}_softmax() {{
  TFLMRegistration kernel = tflite::Register_SOFTMAX();
  kernel.invoke = [](TfLiteContext* context, TfLiteNode* node) {{
    const TfLiteEvalTensor* x = tflite::micro::GetEvalInput(context, node, 0);
    if (x->type != kTfLiteInt16) return tflite::Register_SOFTMAX().invoke(context, node);
    const tflite::RuntimeShape shape = tflite::micro::GetTensorShape(x);
    TfLiteEvalTensor* y = tflite::micro::GetEvalOutput(context, node, 0);
    const auto& parameters = *static_cast<const tflite::SoftmaxParams*>(node->user_data);
    tflite::reference_ops::SoftmaxInt16(parameters, shape, x->data.i16, shape, y->data.i16);
    return kTfLiteOk;
  }};
  return kernel;
}}
"""

LAYER_CHECK = """
#include "tensorflow/lite/micro/micro_interpreter.h"
#include "tensorflow/lite/micro/micro_profiler_interface.h"

/* An interpreter that compares the result of each op with its golden values, as the op ends. */
class {name}_layer_check : tflite::MicroProfilerInterface, tflite::MicroInterpreter {{
 public:
  {name}_layer_check(const tflite::MicroOpResolver& resolver, uint8_t* arena, size_t arena_bytes)
      : MicroInterpreter(tflite::GetModel({name}_data), resolver, arena, arena_bytes, nullptr,
                         this) {{}}

  /* Runs the first golden input. Returns the name of the first layer that is wrong, or null. */
  const char* FirstWrongLayer() {{
    if (AllocateTensors() != kTfLiteOk) return "AllocateTensors has failed";
    {loads}
    op_ = checked_ = 0;
    wrong_ = nullptr;
    const bool has_run = Invoke() == kTfLiteOk;
    if (wrong_) return wrong_;
    if (!has_run) return "Invoke has failed";
    return checked_ == {MACRO}_LAYER_COUNT ? nullptr : "TF_LITE_STRIP_ERROR_STRINGS hides the ops";
  }}

  TF_LITE_REMOVE_VIRTUAL_DELETE

 private:
  uint32_t BeginEvent(const char*) override {{ return depth_++; }}

  void EndEvent(uint32_t) override {{
    if (--depth_ > 0) return; /* The op lies inside a loop. */
    for (; checked_ < {MACRO}_LAYER_COUNT && {name}_layer_ops[checked_] == op_; ++checked_) {{
      const int32_t tensor = {name}_layer_tensors[checked_];
      const void* found = context().GetEvalTensor(&context(), tensor)->data.data;
      const int32_t start = {name}_layer_starts[checked_], end = {name}_layer_starts[checked_ + 1];
      if (!wrong_ && memcmp(found, {name}_layer_values + start, end - start) != 0) {{
        wrong_ = {name}_layer_names[checked_];
      }}
    }}
    ++op_;
  }}

  int depth_ = 0, op_ = 0, checked_ = 0;
  const char* wrong_ = nullptr;
}};
"""
