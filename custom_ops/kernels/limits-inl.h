// The elementwise minimum and maximum of two vectors, with the same results on every CPU.
//
// This file has no include guard. It is included inside Highway's namespace for each instruction
// set.

// If either argument is NaN, both functions return `x`, which x86 does in one instruction.
template <class V>
HWY_INLINE V AtMost(V x, V limit) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? Min(limit, x)
                                                : IfThenElse(Lt(limit, x), limit, x);
}
template <class V>
HWY_INLINE V AtLeast(V x, V limit) {
  return HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2 ? Max(limit, x)
                                                : IfThenElse(Gt(limit, x), limit, x);
}
