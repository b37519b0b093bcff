/* How tensors lie in memory, and how a kernel reads and writes their values. */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* An exported source defines these two for its model. */
#define HAS_PACKED_VALUES 1
#define MOST_AXES 8

/* The compiler's own macros choose the inner loops. All of them compute the same integers. */
#if defined(__ARM_FEATURE_MVE) && !defined(__ARM_BIG_ENDIAN)
#include <arm_mve.h>
#define USES_HELIUM
#elif defined(__ARM_FEATURE_SIMD32) && defined(__thumb2__) && defined(__GNUC__) && \
    !defined(__ARM_BIG_ENDIAN)
#include <arm_acle.h>
#define USES_DSP
#endif
#if defined(__clang__) /* Some helpers are used only by the inner loops for other cores. */
#pragma clang diagnostic ignored "-Wunused-function"
#endif
#if UINTPTR_MAX < 0xFFFFFFFF || (-1 >> 1) != -1
#error "This code needs a core of at least 32 bits, and a right shift that keeps the sign."
#endif

static inline int32_t Min(int32_t a, int32_t b) { return a < b ? a : b; }

static inline int32_t Max(int32_t a, int32_t b) { return a > b ? a : b; }

static inline int32_t Clamp(int32_t x, int32_t low, int32_t high) { return Min(Max(x, low), high); }

/* The integers of a tensor are called codes, and `real value = (code - zero_point) * scale`.
   Codes of under 8 bits are packed without gaps, the first into the lowest bits of a byte. */
typedef struct {
  /* A tensor that is computed in strips may be scattered over the arena, in pieces of `piece_size`
     values. This array then holds the offset of each piece. Otherwise it is null. */
  const uint32_t* pieces;
  int32_t piece_size;
  int16_t bits; /* The bits per value: 2 to 8, 16 or 32. */
  int16_t zero_point;
} Layout;

/* Kernels may read three bytes past a packed tensor, so the arena and the constants are padded. */
static inline int IsPacked(int32_t bits) { return HAS_PACKED_VALUES && bits < 8; }

/* A position in a tensor, which moves on by `step` values with each read or write. */
typedef struct {
  uint8_t* bytes;
  int32_t index; /* In values, from `bytes`. */
  int32_t step;
  int32_t room; /* How many values are contiguous from here on. */
  int32_t bits;
  int32_t zero_point;
} Cursor;

/* Returns a cursor at `index`. The const is cast away because one cursor type serves for both
   reading and writing. No kernel writes to its inputs. */
static inline Cursor CursorAt(const void* data, const Layout* layout, int32_t index) {
  Cursor cursor = {(uint8_t*)(uintptr_t)data, index, 1, INT32_MAX, layout->bits,
                   layout->zero_point};
  if (layout->pieces) {
    cursor.bytes += layout->pieces[index / layout->piece_size];
    cursor.index = index % layout->piece_size;
    cursor.room = layout->piece_size - cursor.index;
  }
  return cursor;
}

static int32_t LoadPacked(const uint8_t* bytes, int32_t index, int32_t bits) {
  const uint32_t bit = (uint32_t)index * (uint32_t)bits;
  const uint32_t pair = bytes[bit / 8] | (uint32_t)bytes[bit / 8 + 1] << 8;
  return (int32_t)(pair >> bit % 8 << (32 - bits)) >> (32 - bits);
}

static void StorePacked(uint8_t* bytes, int32_t index, int32_t bits, int32_t code) {
  const uint32_t bit = (uint32_t)index * (uint32_t)bits, mask = ((1u << bits) - 1) << bit % 8;
  const uint32_t field = ((uint32_t)code << bit % 8) & mask;
  bytes += bit / 8;
  bytes[0] = (uint8_t)((bytes[0] & ~mask) | field);
  if (mask >> 8) bytes[1] = (uint8_t)((bytes[1] & ~mask >> 8) | field >> 8);
}

/* Reads one code. The arena is an array of bytes, so C allows wider reads only through memcpy. */
static inline int32_t Load(const uint8_t* bytes, int32_t index, int32_t bits) {
  int16_t half;
  int32_t word;
  if (bits == 8) return (int8_t)bytes[index];
  if (bits == 16) return memcpy(&half, bytes + 2 * index, 2), half;
  if (IsPacked(bits)) return LoadPacked(bytes, index, bits);
  return memcpy(&word, bytes + 4 * index, 4), word;
}

static inline void Store(uint8_t* bytes, int32_t index, int32_t bits, int32_t code) {
  const int16_t half = (int16_t)code;
  if (bits == 8) {
    bytes[index] = (uint8_t)code;
  } else if (bits == 16) {
    memcpy(bytes + 2 * index, &half, 2);
  } else if (IsPacked(bits)) {
    StorePacked(bytes, index, bits, code);
  } else {
    memcpy(bytes + 4 * index, &code, 4);
  }
}

/* Returns the next value, as its code minus the zero point. */
static inline int32_t Take(Cursor* x) {
  const int32_t code = Load(x->bytes, x->index, x->bits);
  x->index += x->step;
  return code - x->zero_point;
}

static inline void Put(Cursor* y, int32_t value) {
  Store(y->bytes, y->index, y->bits, value + y->zero_point);
  y->index += y->step;
}

/* How to bring a sum to the scale of the result: multiply by `multiplier / 2^shift`, round with
   ties upward, and clamp. The limits are relative to the zero point, and include any ReLU. */
typedef struct {
  int32_t multiplier;
  int32_t shift;
  int32_t low;
  int32_t high;
} Rescaling;

static inline int32_t RoundAndClamp(int64_t product, int32_t shift, int32_t low, int32_t high) {
  const int64_t rounded = ((product >> (shift - 1)) + 1) >> 1;
  return rounded < low ? low : rounded > high ? high : (int32_t)rounded;
}

static inline int32_t RescaleLong(int64_t sum, const Rescaling* by) {
  return RoundAndClamp(sum * by->multiplier, by->shift, by->low, by->high);
}

/* Returns `a * b / 2^32`, rounded with ties upward. */
static inline int32_t HighHalf(int32_t a, int32_t b) {
#if (defined(USES_DSP) || defined(USES_HELIUM)) && defined(__GNUC__)
  __asm__("smmulr %0, %1, %2" : "=r"(a) : "r"(a), "r"(b));
  return a;
#else
  return (int32_t)(((int64_t)a * b + 0x80000000) >> 32);
#endif
}

/* Shifts a sum left by `32 - shift`, for `HighHalf`. A shift under 32 comes with a multiplier of at
   least 2^30, so a sum that is clamped here still saturates its result. */
static inline int32_t Lifted(int32_t sum, int32_t shift) {
  const int32_t limit = 1 << (shift - 2);
  return shift < 32 ? Clamp(sum, -limit, limit) * (1 << (32 - shift)) : sum;
}

/* Equals `RescaleLong`, for a sum of 32 bits and a shift of at most 32. */
static inline int32_t Rescale(int32_t sum, const Rescaling* by) {
  return Clamp(HighHalf(Lifted(sum, by->shift), by->multiplier), by->low, by->high);
}
