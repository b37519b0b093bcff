// Which instruction sets Highway compiles for. Include this before Highway.

#ifndef KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
#define KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_

// Left out: variants that add nothing to float arithmetic but build time, and those whose vectors
// have no size and so cannot be members of a struct.
#undef HWY_DISABLED_TARGETS
#define HWY_DISABLED_TARGETS                                                              \
  (HWY_SSSE3 | HWY_AVX3_DL | HWY_AVX3_ZEN4 | HWY_AVX3_SPR | HWY_AVX10_2 | HWY_NEON_BF16 | \
   HWY_ALL_SVE | HWY_RVV)

#endif  // KERAS_QDQ_KERNELS_INSTRUCTION_SETS_H_
