/* The layers that need a whole line for each of their results. */
#include "lines.h"

static int64_t SumOf(Cursor x, int32_t count) {
  int64_t sum = 0;
  for (; count > 0; --count) sum += Take(&x);
  return sum;
}

/* Sums a line. It also computes means, whose rescaling divides by the count. */
static void Sum(const Line* line) {
  Cursor y = line->y;
  Put(&y, Rescale((int32_t)SumOf(line->x[0], line->count), (const Rescaling*)line->settings));
}

/* Adds each value to its 32-bit total, so that a global pooling can take its input in strips. */
static void Accumulate(const Line* line) {
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n, y.index += y.step) {
    Store(y.bytes, y.index, 32, Load(y.bytes, y.index, 32) + Take(&x));
  }
}

static void AccumulateMaximum(const Line* line) {
  Cursor x = line->x[0], y = line->y;
  for (int32_t n = line->count; n > 0; --n, y.index += y.step) {
    Store(y.bytes, y.index, 32, Max(Load(y.bytes, y.index, 32), Take(&x)));
  }
}

/* Reduces a line with an `Operator`. */
static void Fold(const Line* line) {
  const Operator own = *(const Operator*)line->settings;
  Cursor x = line->x[0], y = line->y;
  int32_t result = Take(&x);
  for (int32_t n = line->count - 1; n > 0; --n) result = own.function(result, Take(&x));
  Put(&y, result);
}

/* Divides 64-bit integers, since the compiler's division would link a large library function. */
static uint64_t Quotient(uint64_t dividend, uint64_t divisor) {
  uint64_t quotient = 0, bit = 1;
  while (divisor <= dividend >> 1) divisor <<= 1, bit <<= 1;
  for (; bit; bit >>= 1, divisor >>= 1) {
    if (dividend >= divisor) dividend -= divisor, quotient |= bit;
  }
  return quotient;
}

/* Averages the valid values of a line, in which the masked values are 0 already. The mean has 12
   fractional bits until it is rescaled. */
static void MaskedMean(const Line* line) {
  const int64_t sum = SumOf(line->x[0], line->count) * 4096, valid = SumOf(line->x[1], line->count);
  const int64_t size =
      (int64_t)Quotient((uint64_t)(sum < 0 ? -sum : sum), valid > 0 ? (uint64_t)valid : 1);
  Cursor y = line->y;
  Put(&y, Rescale((int32_t)(sum < 0 ? -size : size), (const Rescaling*)line->settings));
}

/* Computes one value of a matrix product of two activations, or a sum of squares. */
static void DotProduct(const Line* line) {
  Cursor a = line->x[0], b = line->x[1], y = line->y;
  int64_t sum = 0;
  for (int32_t n = line->count; n > 0; --n) sum += Take(&a) * Take(&b);
  Put(&y, RescaleLong(sum, (const Rescaling*)line->settings));
}

/* Equals `DotProduct`, for one-byte codes whose sum fits 32 bits. */
static void DotProductOfBytes(const Line* line) {
  const Cursor *a = &line->x[0], *b = &line->x[1];
  const int8_t *first = BytesOf(a), *second = BytesOf(b);
  Cursor y = line->y;
  int32_t sum = 0, n = 0;
#if defined(USES_HELIUM)
  if (a->step == 1 && (uint32_t)b->step < 8192) {
    const uint16x8_t places = vmulq_n_u16(vidupq_n_u16(0, 1), (uint16_t)b->step);
    for (; n + 8 <= line->count; n += 8) {
      const int16x8_t others = vldrbq_gather_offset_s16(second + n * b->step, places);
      sum = vmladavaq_s16(sum, vsubq_n_s16(vldrbq_s16(first + n), (int16_t)a->zero_point),
                          vsubq_n_s16(others, (int16_t)b->zero_point));
    }
  }
#endif
  for (; n < line->count; ++n) {
    sum += (first[n * a->step] - a->zero_point) * (second[n * b->step] - b->zero_point);
  }
  Put(&y, Rescale(sum, (const Rescaling*)line->settings));
}

typedef struct {
  /* Maps a value's distance from the maximum to an exponent with 16 fractional bits. */
  Rescaling to_exponent;
  Rescaling to_result; /* Maps a probability with 26 fractional bits to the output. */
} Exponentials;

/* Returns `2^-exponent` with 22 fractional bits. A polynomial handles the exponent's fraction. */
static int32_t PowerOfHalf(int32_t exponent) {
  const int32_t fraction = (exponent & 0xFFFF) << 15;
  int32_t power = HighHalf(2 * 28924, fraction) - 223760;
  power = HighHalf(2 * power, fraction) + 1004664;
  power = HighHalf(2 * power, fraction) - 2906972;
  power = HighHalf(2 * power, fraction) + 4194304;
  return ((2 * power >> (exponent >> 16)) + 1) >> 1;
}

/* This many exponentials are kept on the stack. Any further ones are computed twice. */
#define KEPT_POWERS 64

static void Softmax(const Line* line) {
  const Exponentials by = *(const Exponentials*)line->settings;
  Cursor x = line->x[0], y = line->y;
  int32_t largest = INT32_MIN, reciprocal = 0, kept[KEPT_POWERS];
  int64_t total = 0;
  for (int32_t n = line->count; n > 0; --n) largest = Max(largest, Take(&x));
  /* The first pass adds up the exponentials, and the second divides each by that total. */
  for (int pass = 0; pass < 2; ++pass) {
    x = line->x[0];
    for (int32_t n = 0; n < line->count; ++n) {
      const int32_t distance = largest - Take(&x), is_kept = n < KEPT_POWERS;
      const int32_t power =
          pass && is_kept ? kept[n] : PowerOfHalf(Rescale(distance, &by.to_exponent));
      if (is_kept) kept[n] = power;
      if (pass) Put(&y, Rescale((int32_t)((int64_t)power * reciprocal >> 26), &by.to_result));
      total += power;
    }
    if (!pass) reciprocal = (int32_t)Quotient((uint64_t)1 << 52, (uint64_t)total);
  }
}

typedef struct {
  int32_t count;
  int32_t takes_smallest;
  int32_t gives_indices;
} Ranking;

/* Finds the largest or the smallest values, in order. Among equal values, the lowest index wins. */
static void TopK(const Line* line) {
  const Ranking* ranking = (const Ranking*)line->settings;
  const int32_t flip = -ranking->takes_smallest; /* Flipping all bits reverses the order. */
  int32_t previous = INT32_MAX, previous_index = -1;
  Cursor y = line->y;
  for (int32_t k = 0; k < ranking->count; ++k) {
    Cursor x = line->x[0];
    int32_t best = 0, best_index = -1;
    for (int32_t n = 0; n < line->count; ++n) {
      const int32_t value = Take(&x) ^ flip;
      const int is_left = value < previous || (value == previous && n > previous_index);
      if (is_left && (best_index < 0 || value > best)) best = value, best_index = n;
    }
    Put(&y, ranking->gives_indices ? best_index : best ^ flip);
    previous = best, previous_index = best_index;
  }
}
