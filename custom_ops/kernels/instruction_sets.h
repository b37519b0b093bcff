// Which instruction sets Highway compiles for. Include this before Highway.

#ifndef KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
#define KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_

// These two add VNNI and NEON's dot products, which only a file that multiplies bytes asks for.
#ifdef QDQ_MULTIPLIES_BYTES
#define QDQ_UNUSED_BYTE_TARGETS 0
#else
#define QDQ_UNUSED_BYTE_TARGETS (HWY_AVX3_DL | HWY_NEON_BF16)
#endif

// Also left out: variants that add nothing but build time, and those whose vectors have no size
// and so cannot be members of a struct.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS                                                          \
  (QDQ_UNUSED_BYTE_TARGETS | HWY_SSSE3 | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | \
   HWY_ALL_SVE | HWY_RVV)

#endif  // KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
