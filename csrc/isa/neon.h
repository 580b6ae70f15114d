// The 16-lane vector types on NEON with the dot-product instructions, as four registers each.
// portable.h defines each operation.
#pragma once

#include <arm_neon.h>

#define SKIPSTONE_UNROLL _Pragma("GCC unroll 32")

namespace skipstone::SKIPSTONE_ISA {

inline constexpr bool kHasInt8Dot = true;
inline constexpr int kByteOffset = 0;  // sdot is signed on both sides.
// 20 registers of sums, which leaves room for a vector of weights and for unpacking q4 and q6. A
// lone row takes two strips, since four would need 16 more registers for their weights.
inline constexpr int kTileRows = 5;
inline constexpr int kAccumulators = 3;

struct F {
  float32x4_t a, b, c, d;
};
struct I {
  int32x4_t a, b, c, d;
};
// A vector that is known to hold one word in every lane. The multiplies can read that word from a
// single lane, so that it costs them a plain load and no broadcast.
struct Splat : I {
  float word;  // The word's bits, as a float, which loads straight into a vector register.
};

// Applies `op` to each of the four registers of the arguments.
template <typename Vector, typename Op, typename... Arguments>
SKIPSTONE_INLINE Vector by_quarters(Op op, Arguments... x) {
  return {op(x.a...), op(x.b...), op(x.c...), op(x.d...)};
}

SKIPSTONE_INLINE F splat(float x) {
  const float32x4_t v = vdupq_n_f32(x);
  return {v, v, v, v};
}
SKIPSTONE_INLINE F load(const float* p) {
  return {vld1q_f32(p), vld1q_f32(p + 4), vld1q_f32(p + 8), vld1q_f32(p + 12)};
}
SKIPSTONE_INLINE void store(float* p, F x) {
  vst1q_f32(p, x.a);
  vst1q_f32(p + 4, x.b);
  vst1q_f32(p + 8, x.c);
  vst1q_f32(p + 12, x.d);
}
SKIPSTONE_INLINE F load_bf16(const void* p) {
  const auto* words = static_cast<const uint16_t*>(p);
  const uint16x8_t low = vld1q_u16(words), high = vld1q_u16(words + 8), zero = vdupq_n_u16(0);
  return {
      vreinterpretq_f32_u16(vzip1q_u16(zero, low)), vreinterpretq_f32_u16(vzip2q_u16(zero, low)),
      vreinterpretq_f32_u16(vzip1q_u16(zero, high)), vreinterpretq_f32_u16(vzip2q_u16(zero, high))};
}
SKIPSTONE_INLINE F load_f16(const void* p) {
  const auto* words = static_cast<const uint16_t*>(p);
  const float16x8_t low = vreinterpretq_f16_u16(vld1q_u16(words));
  const float16x8_t high = vreinterpretq_f16_u16(vld1q_u16(words + 8));
  return {vcvt_f32_f16(vget_low_f16(low)), vcvt_high_f32_f16(low), vcvt_f32_f16(vget_low_f16(high)),
          vcvt_high_f32_f16(high)};
}

// `p` and `q` are the same register of `x` and of `y`.
#define SKIPSTONE_LANEWISE(Vector, name, expression)                             \
  SKIPSTONE_INLINE Vector name(Vector x, Vector y) {                             \
    return by_quarters<Vector>([](auto p, auto q) { return expression; }, x, y); \
  }
SKIPSTONE_LANEWISE(F, operator+, vaddq_f32(p, q))
SKIPSTONE_LANEWISE(F, operator-, vsubq_f32(p, q))
SKIPSTONE_LANEWISE(F, operator*, vmulq_f32(p, q))
SKIPSTONE_LANEWISE(F, operator/, vdivq_f32(p, q))
// fmax passes on a NaN from either side and fmaxnm from neither, and both put -0 below +0.
SKIPSTONE_LANEWISE(F, max, vbslq_f32(vcgtq_f32(p, q), p, q))
SKIPSTONE_LANEWISE(F, min, vbslq_f32(vcltq_f32(p, q), p, q))
SKIPSTONE_LANEWISE(I, operator+,
                   vreinterpretq_s32_u32(vaddq_u32(vreinterpretq_u32_s32(p),
                                                   vreinterpretq_u32_s32(q))))
SKIPSTONE_LANEWISE(I, operator&, vandq_s32(p, q))
SKIPSTONE_LANEWISE(I, add_bytes,
                   vreinterpretq_s32_u8(vaddq_u8(vreinterpretq_u8_s32(p), vreinterpretq_u8_s32(q))))
#undef SKIPSTONE_LANEWISE

// The same, with the registers and the result seen as int16.
#define SKIPSTONE_INT16(name, expression)                                                     \
  SKIPSTONE_INLINE I name(I x, I y) {                                                         \
    const auto quarter = [](int32x4_t x_words, int32x4_t y_words) {                           \
      const int16x8_t p = vreinterpretq_s16_s32(x_words), q = vreinterpretq_s16_s32(y_words); \
      return vreinterpretq_s32_s16(expression);                                               \
    };                                                                                        \
    return by_quarters<I>(quarter, x, y);                                                     \
  }
SKIPSTONE_INLINE int16x8_t dot_pairs(int8x16_t p, int8x16_t q) {
  return vpaddq_s16(vmull_s8(vget_low_s8(p), vget_low_s8(q)), vmull_high_s8(p, q));
}
SKIPSTONE_INT16(add_int16, vqaddq_s16(p, q))
SKIPSTONE_INT16(multiply_int16, vreinterpretq_s16_u16(vmulq_u16(vreinterpretq_u16_s16(p),
                                                                vreinterpretq_u16_s16(q))))
SKIPSTONE_INT16(exceeds_int16, vreinterpretq_s16_u16(vcgtq_s16(vabsq_s16(p), q)))
SKIPSTONE_INT16(dot_pairs, dot_pairs(vreinterpretq_s8_s16(p), vreinterpretq_s8_s16(q)))
#undef SKIPSTONE_INT16

SKIPSTONE_INLINE F fma(F x, F y, F z) {
  return by_quarters<F>([](auto p, auto q, auto sum) { return vfmaq_f32(sum, p, q); }, x, y, z);
}
SKIPSTONE_INLINE F abs(F x) {
  return by_quarters<F>([](auto p) { return vabsq_f32(p); }, x);
}
SKIPSTONE_INLINE float first_lane(F x) { return vgetq_lane_f32(x.a, 0); }
SKIPSTONE_INLINE F select_first(int n, F x, F rest) {
  const I lanes{{0, 1, 2, 3}, {4, 5, 6, 7}, {8, 9, 10, 11}, {12, 13, 14, 15}};
  const auto keep = [n](auto lane, auto p, auto q) {
    return vbslq_f32(vcltq_s32(lane, vdupq_n_s32(n)), p, q);
  };
  return by_quarters<F>(keep, lanes, x, rest);
}
template <int Distance>
SKIPSTONE_INLINE F swap_lanes(F x) {
  if constexpr (Distance == 1) return by_quarters<F>([](auto p) { return vrev64q_f32(p); }, x);
  if constexpr (Distance == 2) return by_quarters<F>([](auto p) { return vextq_f32(p, p, 2); }, x);
  if constexpr (Distance == 4) return {x.b, x.a, x.d, x.c};
  if constexpr (Distance == 8) return {x.c, x.d, x.a, x.b};
}
template <int Distance>
SKIPSTONE_INLINE void exchange_lanes(F& x, F& y) {
  const auto quarter = [](float32x4_t& first, float32x4_t& second) {
    const float32x4_t p = first, q = second;
    if constexpr (Distance == 1) {
      first = vtrn1q_f32(p, q), second = vtrn2q_f32(p, q);
    } else if constexpr (Distance == 2) {
      first = vcombine_f32(vget_low_f32(p), vget_low_f32(q));
      second = vcombine_f32(vget_high_f32(p), vget_high_f32(q));
    } else {
      first = q, second = p;
    }
  };
  if constexpr (Distance < 4)
    quarter(x.a, y.a), quarter(x.b, y.b), quarter(x.c, y.c), quarter(x.d, y.d);
  if constexpr (Distance == 4) quarter(x.b, y.a), quarter(x.d, y.c);
  if constexpr (Distance == 8) quarter(x.c, y.a), quarter(x.d, y.b);
}
SKIPSTONE_INLINE F add_to_exponent(F x, F low_bits) {
  const auto add = [](float32x4_t p, float32x4_t bits) {
    const uint32x4_t shifted = vshlq_n_u32(vreinterpretq_u32_f32(bits), 23);
    return vreinterpretq_f32_u32(vaddq_u32(vreinterpretq_u32_f32(p), shifted));
  };
  return by_quarters<F>(add, x, low_bits);
}

// fcvtns alone would turn a NaN into 0, and saturate upwards.
SKIPSTONE_INLINE I round_to_int(F x) {
  const auto round = [](float32x4_t p) {
    const uint32x4_t fits = vcltq_f32(p, vdupq_n_f32(0x1p31f));
    return vbslq_s32(fits, vcvtnq_s32_f32(p), vdupq_n_s32(INT32_MIN));
  };
  return by_quarters<I>(round, x);
}
SKIPSTONE_INLINE F to_float(I x) {
  return by_quarters<F>([](auto p) { return vcvtq_f32_s32(p); }, x);
}
SKIPSTONE_INLINE F bits_as_float(I x) {
  return by_quarters<F>([](auto p) { return vreinterpretq_f32_s32(p); }, x);
}
SKIPSTONE_INLINE I float_bits(F x) {
  return by_quarters<I>([](auto p) { return vreinterpretq_s32_f32(p); }, x);
}
SKIPSTONE_INLINE Splat splat_int(int32_t x) {
  const int32x4_t v = vdupq_n_s32(x);
  return {{v, v, v, v}, __builtin_bit_cast(float, x)};
}
SKIPSTONE_INLINE I load_int(const void* p) {
  const auto quarter = [p](int i) {
    return vreinterpretq_s32_u8(vld1q_u8(static_cast<const uint8_t*>(p) + 16 * i));
  };
  return {quarter(0), quarter(1), quarter(2), quarter(3)};
}
SKIPSTONE_INLINE I widen_int16(int16x8_t low, int16x8_t high) {
  return {vmovl_s16(vget_low_s16(low)), vmovl_high_s16(low), vmovl_s16(vget_low_s16(high)),
          vmovl_high_s16(high)};
}
SKIPSTONE_INLINE I load_int8(const void* p) {
  const int8x16_t bytes = vld1q_s8(static_cast<const int8_t*>(p));
  return widen_int16(vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes));
}
SKIPSTONE_INLINE I load_uint8(const void* p) {
  const uint8x16_t bytes = vld1q_u8(static_cast<const uint8_t*>(p));
  return widen_int16(vreinterpretq_s16_u16(vmovl_u8(vget_low_u8(bytes))),
                     vreinterpretq_s16_u16(vmovl_high_u8(bytes)));
}
SKIPSTONE_INLINE void store_int(void* p, I x) {
  const auto quarter = [p](int i, int32x4_t words) {
    vst1q_u8(static_cast<uint8_t*>(p) + 16 * i, vreinterpretq_u8_s32(words));
  };
  quarter(0, x.a), quarter(1, x.b), quarter(2, x.c), quarter(3, x.d);
}
SKIPSTONE_INLINE int16x8_t narrow_to_int16(int32x4_t low, int32x4_t high) {
  return vqmovn_high_s32(vqmovn_s32(low), high);
}
SKIPSTONE_INLINE int8x16_t narrow_to_int8(I x) {
  return vqmovn_high_s16(vqmovn_s16(narrow_to_int16(x.a, x.b)), narrow_to_int16(x.c, x.d));
}
SKIPSTONE_INLINE void store_int8(void* p, I x) {
  vst1q_s8(static_cast<int8_t*>(p), narrow_to_int8(x));
}
SKIPSTONE_INLINE I pack_int8(I a, I b, I c, I d) {
  const auto quarter = [](I x) { return vreinterpretq_s32_s8(narrow_to_int8(x)); };
  return {quarter(a), quarter(b), quarter(c), quarter(d)};
}
SKIPSTONE_INLINE void store_int16(void* p, I x) {
  vst1q_s8(static_cast<int8_t*>(p), vreinterpretq_s8_s16(narrow_to_int16(x.a, x.b)));
  vst1q_s8(static_cast<int8_t*>(p) + 16, vreinterpretq_s8_s16(narrow_to_int16(x.c, x.d)));
}

SKIPSTONE_INLINE I select_bits(I mask, I x, I y) {
  const auto select = [](int32x4_t m, int32x4_t p, int32x4_t q) {
    return vbslq_s32(vreinterpretq_u32_s32(m), p, q);
  };
  return by_quarters<I>(select, mask, x, y);
}
SKIPSTONE_INLINE I abs_bytes(I x) {
  return by_quarters<I>(
      [](int32x4_t p) { return vreinterpretq_s32_s8(vabsq_s8(vreinterpretq_s8_s32(p))); }, x);
}
SKIPSTONE_INLINE I shift_right(I x, int bits) {
  const auto shift = [bits](int32x4_t p) {
    return vreinterpretq_s32_u32(vreinterpretq_u32_s32(p) >> bits);
  };
  return by_quarters<I>(shift, x);
}
SKIPSTONE_INLINE I shift_left(I x, int bits) {
  return by_quarters<I>([bits](int32x4_t p) { return p << bits; }, x);
}
SKIPSTONE_INLINE I lookup_bytes(const uint8_t* table, I indexes) {
  const auto find = [table](int32x4_t p) {
    return vreinterpretq_s32_u8(vqtbl1q_u8(vld1q_u8(table), vreinterpretq_u8_s32(p)));
  };
  return by_quarters<I>(find, indexes);
}
SKIPSTONE_INLINE I load_int8_as_int16(const void* p) {
  const auto* bytes = static_cast<const int8_t*>(p);
  const int8x16_t low = vld1q_s8(bytes), high = vld1q_s8(bytes + 16);
  return {vreinterpretq_s32_s16(vmovl_s8(vget_low_s8(low))),
          vreinterpretq_s32_s16(vmovl_high_s8(low)),
          vreinterpretq_s32_s16(vmovl_s8(vget_low_s8(high))),
          vreinterpretq_s32_s16(vmovl_high_s8(high))};
}

// NEON has no pairwise int16 multiply-add. With the pairs deinterleaved, two widening multiply-adds
// do it at their full rate, and all rows of a tile share the deinterleaving.
SKIPSTONE_INLINE void add_pairs(int32x4_t& low, int32x4_t& high, int32x4_t x_low, int32x4_t x_high,
                                float pair) {
  const int16x8_t p = vreinterpretq_s16_s32(x_low), q = vreinterpretq_s16_s32(x_high);
  const int16x8_t firsts = vuzp1q_s16(p, q), seconds = vuzp2q_s16(p, q);
#ifdef __clang__
  const float32x4_t lanes = vdupq_n_f32(pair);  // Clang 14 takes only a whole register for "x".
#else
  const float lanes = pair;
#endif
  // Assembly, since the optimiser would broadcast the pair and copy out each register's upper half.
  asm("smlal %0.4s, %2.4h, %4.h[0]\n\t"
      "smlal2 %1.4s, %2.8h, %4.h[0]\n\t"
      "smlal %0.4s, %3.4h, %4.h[1]\n\t"
      "smlal2 %1.4s, %3.8h, %4.h[1]"
      : "+&w"(low), "+&w"(high)
      : "w"(firsts), "w"(seconds), "x"(lanes));
}
SKIPSTONE_INLINE I dot_int16(I sum, I x, Splat y) {
  add_pairs(sum.a, sum.b, x.a, x.b, y.word);
  add_pairs(sum.c, sum.d, x.c, x.d, y.word);
  return sum;
}
SKIPSTONE_INLINE I dot_int16(I sum, I x, I y) {
  const auto pairs = [](int32x4_t x_words, int32x4_t y_words) {
    const int16x8_t p = vreinterpretq_s16_s32(x_words), q = vreinterpretq_s16_s32(y_words);
    return vpaddq_s32(vmull_s16(vget_low_s16(p), vget_low_s16(q)), vmull_high_s16(p, q));
  };
  return sum + by_quarters<I>(pairs, x, y);
}
SKIPSTONE_INLINE void add_dot_int16(I* total, I x, I y) { *total = dot_int16(*total, x, y); }
SKIPSTONE_INLINE I dot_int8(I sum, I x, Splat y) {
  const auto add = [word = y.word](int32x4_t total, int32x4_t p) {
    asm("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(total) : "w"(p), "w"(word));
    return total;
  };
  return by_quarters<I>(add, sum, x);
}
SKIPSTONE_INLINE I dot_int16(I x, I y) { return dot_int16(splat_int(0), x, y); }
SKIPSTONE_INLINE I dot_int8(I x, Splat y) { return dot_int8(splat_int(0), x, y); }

}  // namespace skipstone::SKIPSTONE_ISA
