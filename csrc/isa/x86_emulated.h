// AVX-512 and VNNI for testing on a CPU that lacks them: SIMDe's intrinsics, plus those that SIMDe
// 0.7 is missing. Compiled with AVX2, FMA and F16C.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define SKIPSTONE_UNROLL _Pragma("GCC unroll 1")  // Unrolled, it would take minutes to compile.

namespace skipstone::SKIPSTONE_ISA {

// Applies an AVX2 instruction to each half of `in`.
template <typename Out, typename In, typename Op>
SKIPSTONE_INLINE Out by_halves(In in, Op op) {
  const auto* bytes = reinterpret_cast<const char*>(&in);
  const decltype(op(bytes)) halves[2] = {op(bytes), op(bytes + sizeof in / 2)};
  return __builtin_bit_cast(Out, halves);
}

#define SKIPSTONE_BY_HALVES(name, Out, In, Half)  \
  SKIPSTONE_INLINE Out wide_##name(In in) {       \
    return by_halves<Out>(in, [](const char* p) { \
      Half half;                                  \
      __builtin_memcpy(&half, p, sizeof half);    \
      return _mm256_##name(half);                 \
    });                                           \
  }
SKIPSTONE_BY_HALVES(cvtepi32_ps, simde__m512, simde__m512i, __m256i)
SKIPSTONE_BY_HALVES(cvtps_epi32, simde__m512i, simde__m512, __m256)
SKIPSTONE_BY_HALVES(cvtepu16_epi32, simde__m512i, __m256i, __m128i)
SKIPSTONE_BY_HALVES(cvtph_ps, simde__m512, __m256i, __m128i)
#undef SKIPSTONE_BY_HALVES

#define SKIPSTONE_WIDEN_BYTES(name)                                               \
  SKIPSTONE_INLINE simde__m512i wide_##name(__m128i in) {                         \
    return by_halves<simde__m512i>(in, [](const char* p) {                        \
      return _mm256_##name(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(p))); \
    });                                                                           \
  }
SKIPSTONE_WIDEN_BYTES(cvtepi8_epi32)
SKIPSTONE_WIDEN_BYTES(cvtepu8_epi32)
#undef SKIPSTONE_WIDEN_BYTES

SKIPSTONE_INLINE simde__m512 wide_shuffle_f32x4(simde__m512 a, simde__m512 b, int order) {
  __m128 in[8], out[4];
  __builtin_memcpy(in, &a, sizeof a);
  __builtin_memcpy(in + 4, &b, sizeof b);
  for (int i = 0; i < 4; ++i) out[i] = in[i / 2 * 4 + (order >> 2 * i & 3)];
  return __builtin_bit_cast(simde__m512, out);
}

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments.
#undef _mm512_cvtepi32_ps
#undef _mm512_cvtps_epi32
#undef _mm512_cvtepu16_epi32
#undef _mm512_cvtepi8_epi32
#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtph_ps
#undef _mm512_shuffle_f32x4
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_cvtepi32_ps wide_cvtepi32_ps
#define _mm512_cvtps_epi32 wide_cvtps_epi32
#define _mm512_cvtepu16_epi32 wide_cvtepu16_epi32
#define _mm512_cvtepi8_epi32 wide_cvtepi8_epi32
#define _mm512_cvtepu8_epi32 wide_cvtepu8_epi32
#define _mm512_cvtph_ps wide_cvtph_ps
#define _mm512_shuffle_f32x4 wide_shuffle_f32x4

// Stand-ins for the assembly in x86.h. For VNNI, even and odd bytes are multiplied separately, so
// that no pair of products can saturate.
#define SKIPSTONE_STAND_INS(Register, mm, si)                                        \
  SKIPSTONE_INLINE Register madd_int16(Register sum, Register a, Register b) {       \
    return mm##_add_epi32(sum, mm##_madd_epi16(a, b));                               \
  }                                                                                  \
  SKIPSTONE_INLINE Register madd_int8(Register sum, Register u8, Register s8) {      \
    if (!kHasInt8Dot) return mm##_add_epi16(sum, mm##_maddubs_epi16(u8, s8));        \
    const Register even = mm##_set1_epi16(0x00FF), one = mm##_set1_epi16(1);         \
    sum = madd_int16(sum, mm##_maddubs_epi16(mm##_and_##si(even, u8), s8), one);     \
    return madd_int16(sum, mm##_maddubs_epi16(mm##_andnot_##si(even, u8), s8), one); \
  }                                                                                  \
  SKIPSTONE_INLINE Register keep_in_register(Register value) { return value; }
SKIPSTONE_STAND_INS(simde__m256i, simde_mm256, si256)
SKIPSTONE_STAND_INS(simde__m512i, simde_mm512, si512)
#undef SKIPSTONE_STAND_INS

}  // namespace skipstone::SKIPSTONE_ISA
