// Highway compiles this file once per instruction set.

#include "kernels/look_up.h"

#include "kernels/instruction_sets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/look_up.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace qdq {
namespace HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// The table is taken by value: vector stores may alias anything, and would force reloads.
void LookUpAll(const Table table, const float* x, float* out, int64_t size) {
  const hn::ScalableTag<float> d;
  const hn::RebindToSigned<decltype(d)> indices;
  const auto inverse_scale = hn::Set(d, 1 / table.scale), first = hn::Set(d, table.first);
  const auto entry = [&](auto values) HWY_ATTR {
    const auto index = NearestInt(Sub(Mul(values, inverse_scale), first));
    const auto inside = Clamp(index, hn::Zero(indices), hn::Set(indices, table.size - 1));
    return IfThenElse(IsNaN(values), values, GatherIndex(d, table.entries, inside));
  };
  const int64_t lanes = hn::Lanes(d);
  int64_t i = 0;
  for (; i + lanes <= size; i += lanes) hn::StoreU(entry(hn::LoadU(d, x + i)), d, out + i);
  if (i < size) hn::StoreN(entry(hn::LoadN(d, x + i, size - i)), d, out + i, size - i);
}

}  // namespace HWY_NAMESPACE
}  // namespace qdq
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace qdq {

HWY_EXPORT(LookUpAll);
void LookUp(const Table& table, const float* x, float* out, int64_t size) {
  HWY_DYNAMIC_DISPATCH(LookUpAll)(table, x, out, size);
}

}  // namespace qdq
#endif  // HWY_ONCE
