"""The text around the kernels and the constants, with fields that `writing.py` fills."""

HEADER = """{banner}
{guard}

#include <stdint.h>

/* For a tensor with a scale: real = (integer - ZERO_POINT) * SCALE. */
{macros}

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the model. `arena` must have {MACRO}_ARENA_BYTES bytes, and be aligned to 16. The model
   uses no other memory except a small stack. No two arguments may overlap.{arguments} */
{run};
{declarations}
#ifdef __cplusplus
}}
#endif

#endif
"""

SOURCE = """{banner}
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define HAS_PACKED_VALUES {has_packed_values}
#define MOST_AXES {most_axes}

{choice_of_loops}

/* ---- The kernels that this model uses ---- */

{kernels}

/* ---- The weights and the settings of each layer ---- */

{constants}

/* ---- The model ---- */

#ifdef __cplusplus
extern "C" {{
#endif

/* Each kernel gets its settings, its result, its operands, any scratch memory, and the range of
   values to compute. If a tensor is stored in pieces, the settings hold their addresses. */
{run};
{run} {{
  uint8_t* const memory = (uint8_t*)arena;
{body}
}}
{functions}
#ifdef __cplusplus
}}
#endif
"""

RESET_DECLARATION = """
/* The model keeps its state in the arena, from one run to the next. Call this before the first
   run of each stream. */
void {name}_reset(void* arena);
"""

RESET = """
void {name}_reset(void* arena);
void {name}_reset(void* arena) {{
{body}
}}
"""

SELF_TEST_DECLARATION = """
/* Runs stored random inputs, and returns 1 if every output matches Keras bit for bit. It overwrites
   the arena and the outputs. If you link with --gc-sections, it takes flash only if you call it. */
{self_test};
{declarations}
"""

SELF_TEST = """
{declarations}
{definitions}

{self_test};
{self_test} {{
  int is_right = 1;
{reset}  for (int run = 0; run < {count}; ++run) {{
{body}
  }}
{reset}  return is_right;
}}
"""

CHECK = "is_right &= memcmp({y}, {golden}, sizeof {golden}) == 0;"
