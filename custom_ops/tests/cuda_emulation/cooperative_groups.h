// The barrier of a whole grid, on the host.

#ifndef KERAS_QDQ_TESTS_CUDA_EMULATION_COOPERATIVE_GROUPS_H_
#define KERAS_QDQ_TESTS_CUDA_EMULATION_COOPERATIVE_GROUPS_H_

#include "cuda_runtime.h"

namespace cooperative_groups {

struct grid_group {
  void sync() const { emulation::Barrier(); }
};

inline grid_group this_grid() { return {}; }

}  // namespace cooperative_groups

#endif  // KERAS_QDQ_TESTS_CUDA_EMULATION_COOPERATIVE_GROUPS_H_
