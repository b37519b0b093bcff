/* Converts float inputs to codes. Only a model with a float input includes this code.

   Each result goes to memory before the next op reads it, so no compiler can fuse two roundings. */
#include "lines.h"

#ifdef __FAST_MATH__
#error "Compile this file without -ffast-math and -Ofast, which change how its inputs are rounded."
#endif
static inline float AsFloat(int32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

static inline int32_t BitsOf(float value) {
  int32_t bits;
  memcpy(&bits, &value, 4);
  return bits;
}

static int32_t FloatPlus(int32_t a, int32_t b) { return BitsOf(AsFloat(a) + AsFloat(b)); }

static int32_t FloatMinus(int32_t a, int32_t b) { return BitsOf(AsFloat(a) - AsFloat(b)); }

static int32_t FloatTimes(int32_t a, int32_t b) { return BitsOf(AsFloat(a) * AsFloat(b)); }

static int32_t FloatDivide(int32_t a, int32_t b) { return BitsOf(AsFloat(a) / AsFloat(b)); }

static int32_t FloatMax(int32_t a, int32_t b) { return AsFloat(a) < AsFloat(b) ? b : a; }

static int32_t FloatMin(int32_t a, int32_t b) { return AsFloat(a) > AsFloat(b) ? b : a; }

typedef struct {
  float scale;
  int32_t low;
  int32_t high;
} Scale;

/* Divides by the scale, and rounds with ties to even. NaN gives the lowest code. */
static void Quantize(const Line* line) {
  const Scale by = *(const Scale*)line->settings;
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) {
    /* Volatile drops any extra precision. */
    const volatile float quotient = AsFloat(Take(&x)) / by.scale;
    int32_t nearest = quotient >= (float)by.high ? by.high : by.low;
    if (quotient > (float)by.low && quotient < (float)by.high) {
      const float rest = quotient - (float)(nearest = (int32_t)quotient);
      if (rest > 0.5f || (rest >= 0.5f && nearest % 2)) ++nearest;
      if (rest < -0.5f || (rest <= -0.5f && nearest % 2)) --nearest;
    }
    Put(&y, nearest);
  }
}

/* Multiplies by the scale. With a scale of 1, this casts plain integers to float. */
static void Dequantize(const Line* line) {
  const float scale = ((const Scale*)line->settings)->scale;
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) Put(&y, BitsOf((float)Take(&x) * scale));
}

/* Casts as C does, except that NaN and values beyond 32 bits give the lowest integer. */
static void Truncate(const Line* line) {
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n) {
    const float value = AsFloat(Take(&x));
    Put(&y, value > -2147483648.0f && value < 2147483648.0f ? (int32_t)value : INT32_MIN);
  }
}
