// The 16-lane vector types on AVX-512, with or without VNNI. portable.h defines each operation.
#pragma once

#include "isa/x86.h"

namespace skipstone::SKIPSTONE_ISA {

inline constexpr int kTileRows = 6;
inline constexpr int kAccumulators = 24;

struct F {
  __m512 v;
};
struct I {
  __m512i v;
};

SKIPSTONE_INLINE F splat(float x) { return {_mm512_set1_ps(x)}; }
SKIPSTONE_INLINE F load(const float* p) { return {_mm512_loadu_ps(p)}; }
SKIPSTONE_INLINE void store(float* p, F a) { _mm512_storeu_ps(p, a.v); }
SKIPSTONE_INLINE F load_bf16(const void* p) {
  const __m512i wide = _mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(p)));
  return {_mm512_castsi512_ps(_mm512_slli_epi32(wide, 16))};
}
SKIPSTONE_INLINE F load_f16(const void* p) {
  return {_mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(p)))};
}

SKIPSTONE_INLINE F operator+(F a, F b) { return {_mm512_add_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F operator-(F a, F b) { return {_mm512_sub_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F operator*(F a, F b) { return {_mm512_mul_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F operator/(F a, F b) { return {_mm512_div_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F fma(F a, F b, F c) { return {_mm512_fmadd_ps(a.v, b.v, c.v)}; }
SKIPSTONE_INLINE F max(F a, F b) { return {_mm512_max_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F min(F a, F b) { return {_mm512_min_ps(a.v, b.v)}; }
SKIPSTONE_INLINE F abs(F a) { return {_mm512_andnot_ps(_mm512_set1_ps(-0.0f), a.v)}; }
SKIPSTONE_INLINE float first_lane(F a) { return _mm_cvtss_f32(_mm512_castps512_ps128(a.v)); }
SKIPSTONE_INLINE F select_first(int n, F a, F rest) {
  return {_mm512_mask_blend_ps(static_cast<__mmask16>((1u << n) - 1), rest.v, a.v)};
}
template <int Distance>
SKIPSTONE_INLINE F swap_lanes(F a) {
  if constexpr (Distance == 1) return {_mm512_shuffle_ps(a.v, a.v, 0xB1)};
  if constexpr (Distance == 2) return {_mm512_shuffle_ps(a.v, a.v, 0x4E)};
  if constexpr (Distance == 4) return {_mm512_shuffle_f32x4(a.v, a.v, 0xB1)};
  if constexpr (Distance == 8) return {_mm512_shuffle_f32x4(a.v, a.v, 0x4E)};
}
template <int Distance>
SKIPSTONE_INLINE void exchange_lanes(F& a, F& b) {
  alignas(64) static constexpr struct Sources {
    int32_t of_a[kLanes], of_b[kLanes];  // From 16 on, a lane of `b`.
    constexpr Sources() : of_a(), of_b() {
      for (int i = 0; i < kLanes; ++i) {
        of_a[i] = i & Distance ? kLanes + i - Distance : i;
        of_b[i] = of_a[i] + Distance;
      }
    }
  } kSources;
  const __m512 x = a.v, y = b.v;
  a.v = _mm512_permutex2var_ps(x, _mm512_loadu_si512(kSources.of_a), y);
  b.v = _mm512_permutex2var_ps(x, _mm512_loadu_si512(kSources.of_b), y);
}
SKIPSTONE_INLINE F add_to_exponent(F a, F low_bits) {
  const __m512i shifted = _mm512_slli_epi32(_mm512_castps_si512(low_bits.v), 23);
  return {_mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(a.v), shifted))};
}

SKIPSTONE_INLINE I round_to_int(F a) { return {_mm512_cvtps_epi32(a.v)}; }
SKIPSTONE_INLINE F to_float(I a) { return {_mm512_cvtepi32_ps(a.v)}; }
SKIPSTONE_INLINE F bits_as_float(I a) { return {_mm512_castsi512_ps(a.v)}; }
SKIPSTONE_INLINE I float_bits(F a) { return {_mm512_castps_si512(a.v)}; }
SKIPSTONE_INLINE I splat_int(int32_t x) { return {_mm512_set1_epi32(x)}; }
SKIPSTONE_INLINE I load_int(const void* p) { return {keep_in_register(_mm512_loadu_si512(p))}; }
SKIPSTONE_INLINE I load_int8(const void* p) {
  return {_mm512_cvtepi8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p)))};
}
SKIPSTONE_INLINE I load_uint8(const void* p) {
  return {_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i*>(p)))};
}
SKIPSTONE_INLINE void store_int(void* p, I a) { _mm512_storeu_si512(p, a.v); }
SKIPSTONE_INLINE void store_int8(void* p, I a) {
  _mm_storeu_si128(static_cast<__m128i*>(p), _mm512_cvtsepi32_epi8(a.v));
}
SKIPSTONE_INLINE void store_int16(void* p, I a) {
  _mm256_storeu_si256(static_cast<__m256i*>(p), _mm512_cvtsepi32_epi16(a.v));
}
SKIPSTONE_INLINE I pack_int8(I a, I b, I c, I d) {
  const __m512i bytes =
      _mm512_packs_epi16(_mm512_packs_epi32(a.v, b.v), _mm512_packs_epi32(c.v, d.v));
  return {_mm512_permutexvar_epi32(
      _mm512_setr_epi32(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15), bytes)};
}

SKIPSTONE_INLINE I operator+(I a, I b) { return {_mm512_add_epi32(a.v, b.v)}; }
SKIPSTONE_INLINE I operator&(I a, I b) { return {_mm512_and_si512(a.v, b.v)}; }
SKIPSTONE_INLINE I add_bytes(I a, I b) { return {_mm512_add_epi8(a.v, b.v)}; }
SKIPSTONE_INLINE I abs_bytes(I a) { return {_mm512_abs_epi8(a.v)}; }
SKIPSTONE_INLINE I select_bits(I mask, I a, I b) {
  return {_mm512_ternarylogic_epi32(mask.v, a.v, b.v, 0xCA)};
}
SKIPSTONE_INLINE I add_int16(I a, I b) { return {_mm512_adds_epi16(a.v, b.v)}; }
SKIPSTONE_INLINE I multiply_int16(I a, I b) { return {_mm512_mullo_epi16(a.v, b.v)}; }
SKIPSTONE_INLINE I exceeds_int16(I a, I b) {
  return {_mm512_srai_epi16(_mm512_subs_epi16(b.v, _mm512_abs_epi16(a.v)), 15)};
}
SKIPSTONE_INLINE I dot_pairs(I a, I b) { return {_mm512_maddubs_epi16(a.v, b.v)}; }
SKIPSTONE_INLINE I shift_right(I a, int bits) { return {_mm512_srli_epi32(a.v, bits)}; }
SKIPSTONE_INLINE I shift_left(I a, int bits) { return {_mm512_slli_epi32(a.v, bits)}; }
SKIPSTONE_INLINE I lookup_bytes(const uint8_t* table, I indexes) {
  const __m128i once = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table));
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(once), indexes.v)};
}
SKIPSTONE_INLINE I load_int8_as_int16(const void* p) {
  return {_mm512_cvtepi8_epi16(_mm256_loadu_si256(static_cast<const __m256i*>(p)))};
}

SKIPSTONE_INLINE void add_dot_int16(I* total, I a, I b) {
  total->v = _mm512_add_epi32(total->v, _mm512_madd_epi16(a.v, b.v));
}
SKIPSTONE_INLINE I dot_int16(I sum, I a, I b) { return {madd_int16(sum.v, a.v, b.v)}; }
SKIPSTONE_INLINE I dot_int8(I sum, I u8, I s8) { return {madd_int8(sum.v, u8.v, s8.v)}; }
SKIPSTONE_INLINE I dot_int16(I a, I b) { return {_mm512_madd_epi16(a.v, b.v)}; }
SKIPSTONE_INLINE I dot_int8(I u8, I s8) {
  if constexpr (kHasInt8Dot) return dot_int8(splat_int(0), u8, s8);
  return {_mm512_maddubs_epi16(u8.v, s8.v)};
}

}  // namespace skipstone::SKIPSTONE_ISA
