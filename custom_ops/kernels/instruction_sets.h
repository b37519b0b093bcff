// Which instruction sets Highway compiles for. Include this before Highway.

#ifndef KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
#define KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_

// HWY_AVX3_DL and HWY_NEON_BF16 add VNNI and NEON's dot products. They are compiled only for a file
// that multiplies bytes.
#ifdef QDQ_MULTIPLIES_BYTES
#define QDQ_UNUSED_BYTE_TARGETS 0
#else
#define QDQ_UNUSED_BYTE_TARGETS (HWY_AVX3_DL | HWY_NEON_BF16)
#endif

// Two more kinds of instruction set are disabled: variants that add only build time, and sets whose
// vectors have no fixed size and so cannot be members of a struct.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS                                                          \
  (QDQ_UNUSED_BYTE_TARGETS | HWY_SSSE3 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | \
   HWY_ALL_SVE | HWY_RVV)

#endif  // KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
