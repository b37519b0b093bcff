// What each pass does to one element: the only copy of that arithmetic, for CPU and GPU alike.
//
// This file has no include guard. It is included inside a namespace that supplies Highway's
// operations and the macro QDQ_RULE: once per instruction set by cpu_loops.cc, and for plain
// numbers by scalar.h.

template <Reduction kKind, class V>
QDQ_RULE void Merge(Pair<V>& total, const Pair<V>& part) {
  if constexpr (kKind == Reduction::kExtremes) {
    total = {AtMost(total.first, part.first), AtLeast(total.second, part.second)};
  } else {
    total = {Add(total.first, part.first), Add(total.second, part.second)};
  }
}

// NaN stays NaN, and a NaN limit does nothing.
template <class V>
QDQ_RULE V Clip(V x, V low, V high) {
  return AtLeast(AtMost(x, high), low);
}

template <class V>
QDQ_RULE V RoundToInteger(V x, bool half_up) {
  return half_up ? Floor(Add(x, Constant<V>(0.5f))) : Round(x);
}

template <class V>
QDQ_RULE V Preactivate(const Activation<V>& a, V x) {
  return Add(Mul(x, a.gain), a.offset);
}

template <class V>
QDQ_RULE V Activate(const Activation<V>& a, V x) {
  return Clip(Preactivate(a, x), a.floor, a.ceiling);
}

template <class V>
QDQ_RULE void Observe(Pair<V>& extremes, V t) {
  const V finite_or_nan = Add(t, Sub(t, t));
  Merge<Reduction::kExtremes>(extremes, {finite_or_nan, finite_or_nan});
}

template <class V>
QDQ_RULE auto IsOff(const Grid<V>& grid) {
  return Eq(grid.scale, Constant<V>(0));
}

template <class V>
QDQ_RULE auto IsInside(const Grid<V>& grid, V t) {
  return And(Ge(t, Mul(grid.low, grid.scale)), Le(t, Mul(grid.high, grid.scale)));
}

// Selects rather than multiplies, so that an infinite gradient at a clipped value gives 0.
template <class V>
QDQ_RULE V MaskGradient(const GradChannel<V>& c, V x, V dy) {
  const V t = Preactivate(c.activation, x);
  const auto clipped = Or(Le(t, c.activation.floor), Ge(t, c.activation.ceiling));
  return IfThenElseZero(AndNot(clipped, Or(IsOff(c.grid), IsInside(c.grid, t))), dy);
}

// Each Apply returns the element to write, if its pass writes, and updates `totals` if it reduces.

template <class V>
QDQ_RULE V Apply(RangePass pass, const RangePass::Channel<V>& c, V x, V, Pair<V>&) {
  return Mul(RoundToInteger(Mul(Clip(x, c.low, c.high), c.inverse_step), pass.half_up), c.step);
}

template <class V>
QDQ_RULE V Apply(RangeGradPass, const RangeGradPass::Channel<V>& c, V x, V dy, Pair<V>&) {
  return IfThenElseZero(And(Ge(x, c.low), Le(x, c.high)), dy);
}

template <class V>
QDQ_RULE V Apply(ObservePass, const Activation<V>& c, V x, V, Pair<V>& totals) {
  Observe(totals, Activate(c, x));
  return x;
}

template <bool kObserves, class V>
QDQ_RULE V Apply(SnapPass<kObserves> pass, const SnapChannel<V>& c, V x, V, Pair<V>& totals) {
  const V t = Activate(c.activation, x);
  if constexpr (kObserves) Observe(totals, t);
  const V steps = Clip(RoundToInteger(Div(t, c.grid.scale), pass.half_up), c.grid.low, c.grid.high);
  return IfThenElse(IsOff(c.grid), t, Mul(steps, c.grid.scale));
}

template <class V>
QDQ_RULE V Apply(GridGradPass pass, const SnapChannel<V>& c, V x, V dy, Pair<V>& totals) {
  const V t = Activate(c.activation, x);
  const V exact = Div(t, c.grid.scale);
  const V steps = Clip(RoundToInteger(exact, pass.half_up), c.grid.low, c.grid.high);
  const auto inside = IsInside(c.grid, t);
  const V by_scale = Mul(dy, IfThenElse(inside, Sub(steps, exact), steps));
  const V by_zero_point = Mul(dy, IfThenZeroElse(inside, Neg(c.grid.scale)));
  const auto off = IsOff(c.grid);
  Merge<Reduction::kSums>(totals,
                          {IfThenZeroElse(off, by_scale), IfThenZeroElse(off, by_zero_point)});
  return x;
}

template <int kAccess, Reduction kKind, class V>
QDQ_RULE V Apply(SnapGradPass<kAccess, kKind>, const GradChannel<V>& c, V x, V dy,
                 Pair<V>& totals) {
  const V g = MaskGradient(c, x, dy);
  if constexpr (kKind == Reduction::kSums) Merge<kKind>(totals, {g, Mul(g, Sub(x, c.mean))});
  return Mul(g, c.activation.gain);
}

template <class V>
QDQ_RULE V Apply(BatchNormGradPass, const BatchNormGradPass::Channel<V>& c, V x, V dy, Pair<V>&) {
  const V line = Add(c.intercept, Mul(c.slope, Sub(x, c.base.mean)));
  return Mul(Sub(MaskGradient(c.base, x, dy), line), c.base.activation.gain);
}

template <class V>
QDQ_RULE V Apply(MomentsPass, const MomentsPass::Channel<V>& c, V x, V, Pair<V>& totals) {
  const V deviation = Sub(x, c.shift);
  Merge<Reduction::kSums>(totals, {deviation, Mul(deviation, deviation)});
  return x;
}
