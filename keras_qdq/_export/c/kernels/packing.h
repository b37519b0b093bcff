/* Copies runs of codes between tensors and the plain bytes on which the inner loops work. */
#pragma once

#include "tensors.h"

/* Copies bytes in blocks, since the memcpy of a small C library moves one byte at a time. */
static void CopyBytes(int8_t* to, const uint8_t* from, int32_t count) {
#if defined(USES_HELIUM)
  for (; count >= 16; count -= 16, to += 16, from += 16)
    vst1q_s8(to, vld1q_s8((const int8_t*)from));
  vstrbq_p_s8(to, vldrbq_z_s8((const int8_t*)from, vctp8q((uint32_t)count)),
              vctp8q((uint32_t)count));
#else
  for (; count >= 16; count -= 16, to += 16, from += 16) memcpy(to, from, 16);
  if (count & 8) memcpy(to, from, 8), to += 8, from += 8;
  if (count & 4) memcpy(to, from, 4), to += 4, from += 4;
  if (count & 2) memcpy(to, from, 2), to += 2, from += 2;
  if (count & 1) memcpy(to, from, 1);
#endif
}

static void FillBytes(int8_t* to, int32_t code, int32_t count) {
  const uint32_t word = (uint8_t)code * 0x01010101u;
#if defined(USES_HELIUM)
  for (; count >= 16; count -= 16, to += 16) vst1q_s8(to, vdupq_n_s8((int8_t)code));
#else
  for (; count >= 16; count -= 16, to += 16) {
    memcpy(to, &word, 4), memcpy(to + 4, &word, 4), memcpy(to + 8, &word, 4),
        memcpy(to + 12, &word, 4);
  }
#endif
  if (count & 8) memcpy(to, &word, 4), memcpy(to + 4, &word, 4), to += 8;
  if (count & 4) memcpy(to, &word, 4), to += 4;
  if (count & 2) memcpy(to, &word, 2), to += 2;
  if (count & 1) memcpy(to, &word, 1);
}

#ifndef USES_HELIUM
/* Unpacks the four codes in the low bits of `packed` into one sign-extended byte each. */
static inline void UnpackFour(int8_t* to, uint32_t packed, int32_t bits) {
  const uint32_t pair = (1u << 2 * bits) - 1, single = ((1u << bits) - 1) * 0x00010001u;
  uint32_t word = packed & ((1u << 4 * bits) - 1);
  if (bits <= 4) { /* At these widths, a shifted copy does not overlap the codes that stay. */
    word = (word | word << (16 - 2 * bits)) & pair * 0x00010001u;
    word = (word | word << (8 - bits)) & single * 0x0101u;
  } else {
    word = (word & pair) | word >> 2 * bits << 16;
    word = (word & single) | (word >> bits & single) << 8;
  }
  word += (word & 0x01010101u << (bits - 1)) * ((512u >> bits) - 2);
#if defined(USES_DSP)
  __builtin_memcpy(to, &word, 4);
#else
  for (int n = 0; n < 4; ++n) to[n] = (int8_t)(word >> 8 * n);
#endif
}
#endif

#ifndef USES_HELIUM
static inline uint32_t LittleEndianWord(const uint8_t* bytes) {
  return bytes[0] | (uint32_t)bytes[1] << 8 | (uint32_t)bytes[2] << 16 | (uint32_t)bytes[3] << 24;
}
#endif

/* Unpacks groups of eight codes. A group takes `bits` whole bytes. */
static void UnpackGroups(int8_t* to, const uint8_t* from, int32_t bits, int32_t groups) {
#if defined(USES_HELIUM)
  for (; bits == 4 && groups >= 2; groups -= 2, to += 16, from += 8) {
    const int16x8_t pairs = vldrbq_s16((const int8_t*)from);
    const int16x8_t first = vshrq_n_s16(vshlq_n_s16(pairs, 12), 12);
    vst1q_s8(to, vmovntq_s16(vreinterpretq_s8_s16(first), vshrq_n_s16(pairs, 4)));
  }
  /* Each lane fetches the two bytes that hold its code, and shifts the code to its top. */
  const uint16x8_t starts = vmulq_n_u16(vidupq_n_u16(0, 1), (uint16_t)bits);
  const uint16x8_t places = vshrq_n_u16(starts, 3);
  const int16x8_t skipped = vreinterpretq_s16_u16(vandq_u16(starts, vdupq_n_u16(7)));
  const int16x8_t down = vdupq_n_s16((int16_t)(bits - 16)),
                  up = vnegq_s16(vaddq_s16(down, skipped));
  for (; groups > 0; --groups, to += 8, from += bits) {
    const uint16x8_t low = vldrbq_gather_offset_u16(from, places);
    const uint16x8_t pairs = vsliq_n_u16(low, vldrbq_gather_offset_u16(from + 1, places), 8);
    vstrbq_s16(to, vshlq_s16(vreinterpretq_s16_u16(vshlq_u16(pairs, up)), down));
  }
#else
  if (bits == 4) { /* With a known width, the masks and the shifts are constants. */
    for (; groups > 0; --groups, to += 8, from += 4) {
      const uint32_t word = LittleEndianWord(from);
      UnpackFour(to, word, 4);
      UnpackFour(to + 4, word >> 16, 4);
    }
  }
  for (; groups > 0; --groups, to += 8, from += bits) {
    UnpackFour(to, LittleEndianWord(from), bits);
    UnpackFour(to + 4, LittleEndianWord(from + bits / 2) >> bits % 2 * 4, bits);
  }
#endif
}

static void Unpack(int8_t* to, const uint8_t* from, int32_t index, int32_t bits, int32_t count) {
  for (; count > 0 && index & 7; --count) *to++ = (int8_t)LoadPacked(from, index++, bits);
  UnpackGroups(to, from + (index >> 3) * bits, bits, count >> 3);
  for (int32_t n = count & ~7; n < count; ++n) to[n] = (int8_t)LoadPacked(from, index + n, bits);
}

/* Packs `count` codes into `to` from `index` on. The values before and after them are preserved. */
static void Pack(uint8_t* to, int32_t index, int32_t bits, const int8_t* codes, int32_t count) {
  const uint32_t bit = (uint32_t)index * (uint32_t)bits, mask = (1u << bits) - 1;
  const int8_t* const end = codes + count;
  uint32_t held = bit % 8, pending;
  to += bit / 8;
  if (bits == 4 && !held) {
#if defined(USES_HELIUM)
    for (; end - codes >= 16; codes += 16, to += 8) {
      const uint16x8_t pairs = vreinterpretq_u16_s8(vld1q_s8(codes));
      vstrbq_u16(to, vsliq_n_u16(pairs, vshrq_n_u16(pairs, 8), 4));
    }
#endif
    for (; end - codes >= 2; codes += 2) *to++ = (uint8_t)((codes[0] & 15) | codes[1] * 16);
  }
  pending = *to & ((1u << held) - 1);
  while (codes < end) {
    pending |= ((uint32_t)*codes++ & mask) << held;
    held += (uint32_t)bits;
    if (held >= 8) *to++ = (uint8_t)pending, pending >>= 8, held -= 8;
  }
  if (held) *to = (uint8_t)((uint32_t)*to >> held << held | pending);
}

/* Copies `count` codes of a tensor. Each gets one byte, or two if the tensor has 16 bits. */
static void ReadCodes(int8_t* to, const void* x, const Layout* layout, int32_t index,
                      int32_t count) {
  const int32_t width = layout->bits > 8 ? 2 : 1;
  while (count > 0) {
    const Cursor from = CursorAt(x, layout, index);
    const int32_t run = Min(count, from.room);
    if (IsPacked(from.bits)) {
      Unpack(to, from.bytes, from.index, from.bits, run);
    } else {
      CopyBytes(to, from.bytes + from.index * width, run * width);
    }
    to += run * width, index += run, count -= run;
  }
}
