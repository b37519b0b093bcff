/* The layers that compute each result from the values at the same position. */
#include "lines.h"

typedef struct {
  int32_t low;
  int32_t high;
} Limits;

/* Clamps values, for a ReLU or for an input whose C type is wider than its codes. */
static void Saturate(const Line* line) {
  const Limits* limits = (const Limits*)line->settings;
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, Clamp(Take(&x), limits->low, limits->high));
}

/* Reads bytes as unsigned numbers. */
static void CopyUnsigned(const Line* line) {
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, (uint8_t)Take(&x));
}

static void Requantize(const Line* line) {
  const Rescaling by = *(const Rescaling*)line->settings;
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, Rescale(Take(&x), &by));
}

/* A sum is `(a * first + b * second) / 2^shift`, rounded and clamped as a `Rescaling` says. */
typedef struct {
  int32_t first;
  int32_t second;
  int32_t shift;
  int32_t low;
  int32_t high;
} Weighting;

static void Add(const Line* line) {
  const Weighting by = *(const Weighting*)line->settings;
  Cursor a = line->x[0], b = line->x[1], y = line->y;
  for (int32_t n = line->count; n > 0; --n) {
    const int64_t sum = (int64_t)Take(&a) * by.first + (int64_t)Take(&b) * by.second;
    Put(&y, RoundAndClamp(sum, by.shift, by.low, by.high));
  }
}

/* Equals `Add`, for one-byte codes whose sums fit 32 bits. */
static void AddBytes(const Line* line) {
  const Weighting by = *(const Weighting*)line->settings;
  const int8_t *a = BytesOf(&line->x[0]), *b = BytesOf(&line->x[1]);
  int8_t* y = BytesOf(&line->y);
  const int32_t count = line->count, zero_point = line->y.zero_point;
  const int32_t offset =
      (1 << (by.shift - 1)) - line->x[0].zero_point * by.first - line->x[1].zero_point * by.second;
  const int32_t a_step = line->x[0].step, b_step = line->x[1].step;
  int32_t n = 0;
#if defined(USES_HELIUM)
  for (; a_step == 1 && (b_step == 1 || b_step == 0) && n + 4 <= count; n += 4) {
    int32x4_t sum = vmlaq_n_s32(vdupq_n_s32(offset), vldrbq_s32(a + n), by.first);
    sum = vmlaq_n_s32(sum, b_step ? vldrbq_s32(b + n) : vdupq_n_s32(*b), by.second);
    sum = vmaxq_s32(vshlq_r_s32(sum, -by.shift), vdupq_n_s32(by.low));
    vstrbq_s32(y + n, vaddq_n_s32(vminq_s32(sum, vdupq_n_s32(by.high)), zero_point));
  }
#endif
  for (; n < count; ++n) {
    const int32_t sum = a[n * a_step] * by.first + b[n * b_step] * by.second + offset;
    y[n] = (int8_t)(Clamp(sum >> by.shift, by.low, by.high) + zero_point);
  }
}

static void Multiply(const Line* line) {
  const Rescaling by = *(const Rescaling*)line->settings;
  Cursor a = line->x[0], b = line->x[1], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, Rescale(Take(&a) * Take(&b), &by));
}

static void Select(const Line* line) {
  Cursor mask = line->x[0], a = line->x[1], b = line->x[2], y = line->y;
  for (int32_t n = line->count; n > 0; --n) {
    const int32_t first = Take(&a), second = Take(&b);
    Put(&y, Take(&mask) ? first : second);
  }
}

/* The thresholds that turn plain integers into codes of up to 8 bits. */
typedef struct {
  const int32_t* starts; /* For each code, the smallest integer that gets at least that code. */
  int32_t reached;       /* The number of codes that some integer gets. */
} Thresholds;

static void QuantizeIntegers(const Line* line) {
  const Thresholds* thresholds = (const Thresholds*)line->settings;
  Cursor x = line->x[0], y = line->y;
  const int32_t half = 1 << (y.bits - 1);
  y.zero_point = -half;
  for (int32_t n = line->count; n > 0; --n) {
    const int32_t value = Take(&x);
    int32_t place = 0;
    for (int32_t step = half; step > 0; step >>= 1) {
      if (place + step < thresholds->reached && thresholds->starts[place + step] <= value)
        place += step;
    }
    Put(&y, place);
  }
}

/* A lookup table for a function of codes of up to 8 bits. */
typedef struct {
  const void* results; /* The output code for each input code, from the lowest up. */
  int32_t result_bits;
} Table;

static void LookUp(const Line* line) {
  const Table table = *(const Table*)line->settings;
  Cursor x = line->x[0], y = line->y;
  x.zero_point = -(1 << (x.bits - 1));
  y.zero_point = 0;
  for (int32_t n = line->count; n > 0; --n) {
    Put(&y, Load((const uint8_t*)table.results, Take(&x), table.result_bits));
  }
}

/* A function of 16-bit codes. Each block of 512 codes has as many evenly spaced knots as the
   function needs there, and the results between two knots lie on a straight line. */
typedef struct {
  /* The index of each block's first knot, and then of the last knot, modulo 65,536. */
  const uint16_t* first_knots;
  const int16_t* knots;
} Curve;

static void Interpolate(const Line* line) {
  const Curve curve = *(const Curve*)line->settings;
  Cursor x = line->x[0], y = line->y;
  x.zero_point = INT16_MIN;
  y.zero_point = 0;
  for (int32_t n = line->count; n > 0; --n) {
    const int32_t index = Take(&x);
    const uint16_t* block = curve.first_knots + (index >> 9);
    const int32_t position = (index & 511) * (uint16_t)(block[1] - block[0]);
    const int16_t* knot = curve.knots + block[0] + (position >> 9);
    Put(&y, knot[0] + (((knot[1] - knot[0]) * (position & 511) + 256) >> 9));
  }
}

static void Combine(const Line* line) {
  const Operator own = *(const Operator*)line->settings;
  Cursor a = line->x[0], b = line->x[1], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, own.function(Take(&a), Take(&b)));
}

static int32_t Equal(int32_t a, int32_t b) { return a == b; }

static int32_t NotEqual(int32_t a, int32_t b) { return a != b; }

static int32_t Less(int32_t a, int32_t b) { return a < b; }

static int32_t LessEqual(int32_t a, int32_t b) { return a <= b; }

static int32_t Greater(int32_t a, int32_t b) { return a > b; }

static int32_t GreaterEqual(int32_t a, int32_t b) { return a >= b; }

static int32_t Both(int32_t a, int32_t b) { return a && b; }

static int32_t Either(int32_t a, int32_t b) { return a || b; }

/* As in TensorFlow, integers wrap around. */
static int32_t Plus(int32_t a, int32_t b) { return (int32_t)((uint32_t)a + (uint32_t)b); }

static int32_t Minus(int32_t a, int32_t b) { return (int32_t)((uint32_t)a - (uint32_t)b); }

static int32_t Times(int32_t a, int32_t b) { return (int32_t)((uint32_t)a * (uint32_t)b); }

/* Rounds downward. A division by 0 gives 0. */
static int32_t FloorDivide(int32_t a, int32_t b) {
  if (b == 0 || b == -1) return Times(a, b);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

static int32_t Modulo(int32_t a, int32_t b) { return Minus(a, Times(FloorDivide(a, b), b)); }

/* Indices have 32 bits inside the model, whatever the type of their output is. */
static void CopyToInt64(const Line* line) {
  Cursor x = line->x[0];
  int64_t* y = (int64_t*)(void*)line->y.bytes + line->y.index;
  for (int32_t n = 0; n < line->count; ++n) y[n] = Take(&x);
}
