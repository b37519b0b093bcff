// Quantizes a matrix that has one range for each group of rows in each column. On the CPU only.
// keras_qdq/ops/_groups.py is the portable implementation.

#ifndef KERAS_QDQ_KERNELS_GROUPS_H_
#define KERAS_QDQ_KERNELS_GROUPS_H_

#include <cstdint>

#include "kernels/cpu_device.h"
#include "kernels/kernels.h"

namespace qdq {

struct GroupsArgs {
  int64_t rows, columns, group_size;  // The last group may be short.
  IntType format;
  const float* x;       // [rows, columns]
  const float* bounds;  // [2, groups, columns]. Blank bounds are replaced by the range of x.
  bool enabled;

  int64_t groups() const { return CeilDiv(rows, group_size); }
};

// `y` may be `x`. `bounds_in_use` has the shape of the bounds, and `scale` and `zero_point` are
// [groups, columns].
void QuantizeGroups(CpuDevice& device, const GroupsArgs& args, float* y, float* bounds_in_use,
                    float* scale, float* zero_point);

// `bounds_in_use` are those that QuantizeGroups wrote. `dx` may be `dy`.
void QuantizeGroupsGrad(CpuDevice& device, const GroupsArgs& args, const float* bounds_in_use,
                        const float* dy, float* dx, float* d_bounds);

}  // namespace qdq

#endif  // KERAS_QDQ_KERNELS_GROUPS_H_
