// The 16-lane vector types in plain C++. This file defines what each operation means: every other
// instruction set must give the same bits.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>

// Marks the loops that other ISAs unroll to keep a tile in registers.
#define SKIPSTONE_UNROLL _Pragma("GCC unroll 1")

namespace skipstone::SKIPSTONE_ISA {

// Whether `dot_int8` sums four products into each 32-bit lane. If not, it sums two into each
// 16-bit half, wrapping, and the kernel widens them in time; see q8.h.
inline constexpr bool kHasInt8Dot = true;
// `dot_int8`'s first operand holds each code plus this: 128 makes it unsigned, and 0 signed.
inline constexpr int kByteOffset = 128;
// A register tile has at most this many rows. It is widened only up to this many vectors of sums.
inline constexpr int kTileRows = 1;
inline constexpr int kAccumulators = 1;

struct F {
  float v[kLanes];
};
struct I {
  int32_t v[kLanes];
};

template <typename Vector, typename Lane>
SKIPSTONE_INLINE Vector lanewise(Lane lane) {
  Vector out;
  for (int i = 0; i < kLanes; ++i) out.v[i] = lane(i);
  return out;
}

SKIPSTONE_INLINE F splat(float x) {
  return lanewise<F>([&](int) { return x; });
}
SKIPSTONE_INLINE F load(const float* p) {
  return lanewise<F>([&](int i) { return p[i]; });
}
SKIPSTONE_INLINE void store(float* p, F a) { std::memcpy(p, a.v, sizeof a); }
SKIPSTONE_INLINE F load_bf16(const void* p) {
  return lanewise<F>([&](int i) { return from_bf16(static_cast<const uint16_t*>(p)[i]); });
}
SKIPSTONE_INLINE F load_f16(const void* p) {
  return lanewise<F>([&](int i) { return from_f16(static_cast<const uint16_t*>(p)[i]); });
}

#define SKIPSTONE_LANEWISE(name, expression)                         \
  SKIPSTONE_INLINE F name(F x, F y) {                                \
    const auto lane = [](float a, float b) { return expression; };   \
    return lanewise<F>([&](int i) { return lane(x.v[i], y.v[i]); }); \
  }
SKIPSTONE_LANEWISE(operator+, a + b)
SKIPSTONE_LANEWISE(operator-, a - b)
SKIPSTONE_LANEWISE(operator*, a* b)
SKIPSTONE_LANEWISE(operator/, a / b)
SKIPSTONE_LANEWISE(max, a > b ? a : b)  // Both give `b` for a NaN.
SKIPSTONE_LANEWISE(min, a < b ? a : b)
#undef SKIPSTONE_LANEWISE

// a * b + c, rounded once.
SKIPSTONE_INLINE F fma(F a, F b, F c) {
  return lanewise<F>([&](int i) { return std::fma(a.v[i], b.v[i], c.v[i]); });
}
SKIPSTONE_INLINE F abs(F a) {
  return lanewise<F>([&](int i) { return std::fabs(a.v[i]); });
}
SKIPSTONE_INLINE float first_lane(F a) { return a.v[0]; }
// The first n lanes of `a`, then those of `rest`. Requires 0 <= n <= 16.
SKIPSTONE_INLINE F select_first(int n, F a, F rest) {
  return lanewise<F>([&](int i) { return i < n ? a.v[i] : rest.v[i]; });
}
// Swaps each lane with the one `Distance` (1, 2, 4 or 8) away.
template <int Distance>
SKIPSTONE_INLINE F swap_lanes(F a) {
  return lanewise<F>([&](int i) { return a.v[i ^ Distance]; });
}
// Swaps lane i + `Distance` of `a` with lane i of `b`, for each i without that bit (1, 2, 4 or 8).
template <int Distance>
SKIPSTONE_INLINE void exchange_lanes(F& a, F& b) {
  const F x = a, y = b;
  a = lanewise<F>([&](int i) { return i & Distance ? y.v[i ^ Distance] : x.v[i]; });
  b = lanewise<F>([&](int i) { return i & Distance ? y.v[i] : x.v[i ^ Distance]; });
}
// Adds the last 9 bits of each lane of `low_bits` to the exponent field of `a`.
SKIPSTONE_INLINE F add_to_exponent(F a, F low_bits) {
  return lanewise<F>([&](int i) {
    const uint32_t shifted = std::bit_cast<uint32_t>(low_bits.v[i]) << 23;
    return std::bit_cast<float>(std::bit_cast<uint32_t>(a.v[i]) + shifted);
  });
}

// Ties go to even. Kernels pass only |x| <= 2^22, unless the model has produced a NaN.
SKIPSTONE_INLINE I round_to_int(F a) {
  return lanewise<I>([&](int i) {
    const float rounded = (a.v[i] + kRoundingShift) - kRoundingShift;
    return std::fabs(rounded) < 0x1p31f ? static_cast<int32_t>(rounded) : INT32_MIN;
  });
}
SKIPSTONE_INLINE F to_float(I a) {
  return lanewise<F>([&](int i) { return static_cast<float>(a.v[i]); });
}
SKIPSTONE_INLINE F bits_as_float(I a) { return std::bit_cast<F>(a); }
SKIPSTONE_INLINE I float_bits(F a) { return std::bit_cast<I>(a); }
SKIPSTONE_INLINE I splat_int(int32_t x) {
  return lanewise<I>([&](int) { return x; });
}
SKIPSTONE_INLINE I load_int(const void* p) {
  I out;
  std::memcpy(out.v, p, sizeof out);
  return out;
}
// 16 bytes, one to a lane.
SKIPSTONE_INLINE I load_int8(const void* p) {
  return lanewise<I>([&](int i) { return static_cast<const int8_t*>(p)[i]; });
}
SKIPSTONE_INLINE I load_uint8(const void* p) {
  return lanewise<I>([&](int i) { return static_cast<const uint8_t*>(p)[i]; });
}
SKIPSTONE_INLINE void store_int(void* p, I a) { std::memcpy(p, a.v, sizeof a); }

template <typename Narrow, int32_t Limit>
SKIPSTONE_INLINE void store_saturated(void* p, I a) {
  Narrow out[kLanes];
  for (int i = 0; i < kLanes; ++i) out[i] = static_cast<Narrow>(clamp(a.v[i], -Limit - 1, Limit));
  std::memcpy(p, out, sizeof out);
}
SKIPSTONE_INLINE void store_int8(void* p, I a) { store_saturated<int8_t, INT8_MAX>(p, a); }
SKIPSTONE_INLINE void store_int16(void* p, I a) { store_saturated<int16_t, INT16_MAX>(p, a); }
// The 64 bytes that `store_int8` would write for each in turn.
SKIPSTONE_INLINE I pack_int8(I a, I b, I c, I d) {
  int8_t bytes[4][kLanes];
  store_int8(bytes[0], a), store_int8(bytes[1], b), store_int8(bytes[2], c),
      store_int8(bytes[3], d);
  return load_int(bytes);
}

SKIPSTONE_INLINE I operator+(I a, I b) {  // Wraps on overflow.
  return lanewise<I>([&](int i) { return static_cast<int32_t>(uint32_t{0} + a.v[i] + b.v[i]); });
}
SKIPSTONE_INLINE I operator&(I a, I b) {
  return lanewise<I>([&](int i) { return a.v[i] & b.v[i]; });
}
SKIPSTONE_INLINE I add_bytes(I a, I b) {  // Each byte wraps by itself.
  uint8_t x[kVectorBytes], y[kVectorBytes];
  std::memcpy(x, a.v, sizeof x);
  std::memcpy(y, b.v, sizeof y);
  for (int i = 0; i < kVectorBytes; ++i) x[i] += y[i];
  return load_int(x);
}
// Logical shifts. They are fast only if `bits` is a constant once loops are unrolled.
SKIPSTONE_INLINE I shift_right(I a, int bits) {
  return lanewise<I>(
      [&](int i) { return static_cast<int32_t>(static_cast<uint32_t>(a.v[i]) >> bits); });
}
SKIPSTONE_INLINE I shift_left(I a, int bits) {
  return lanewise<I>([&](int i) { return a.v[i] << bits; });
}
// Replaces each byte b, which must be under 16, with table[b].
SKIPSTONE_INLINE I lookup_bytes(const uint8_t* table, I indexes) {
  uint8_t bytes[kVectorBytes];
  std::memcpy(bytes, indexes.v, sizeof bytes);
  for (uint8_t& byte : bytes) byte = table[byte];
  return load_int(bytes);
}
// 32 int8, widened to int16.
SKIPSTONE_INLINE I load_int8_as_int16(const void* p) {
  int16_t wide[2 * kLanes];
  for (int i = 0; i < 2 * kLanes; ++i) wide[i] = static_cast<const int8_t*>(p)[i];
  return load_int(wide);
}

// The bits of `a` where those of `mask` are set, and elsewhere those of `b`.
SKIPSTONE_INLINE I select_bits(I mask, I a, I b) {
  return lanewise<I>([&](int i) { return (mask.v[i] & a.v[i]) | (~mask.v[i] & b.v[i]); });
}

// These see a vector as 32 int16. `p` and `q` are the same one of `x` and of `y`.
#define SKIPSTONE_INT16(name, expression)      \
  SKIPSTONE_INLINE I name(I x, I y) {          \
    int16_t a[2 * kLanes], b[2 * kLanes];      \
    std::memcpy(a, x.v, sizeof a);             \
    std::memcpy(b, y.v, sizeof b);             \
    for (int i = 0; i < 2 * kLanes; ++i) {     \
      const int p = a[i], q = b[i];            \
      a[i] = static_cast<int16_t>(expression); \
    }                                          \
    return load_int(a);                        \
  }
SKIPSTONE_INT16(add_int16, clamp(p + q, INT16_MIN, INT16_MAX))
SKIPSTONE_INT16(multiply_int16, (p * q))            // Wraps.
SKIPSTONE_INT16(exceeds_int16, -(p > q || -p > q))  // All ones if |p| > q. Not for -32,768.
// The dot product of their two int8. Those of `x` must not be negative.
SKIPSTONE_INT16(dot_pairs, static_cast<int8_t>(p) * static_cast<int8_t>(q) + (p >> 8) * (q >> 8))
#undef SKIPSTONE_INT16
SKIPSTONE_INLINE I abs_bytes(I a) {  // Not for -128.
  int8_t bytes[kVectorBytes];
  std::memcpy(bytes, a.v, sizeof bytes);
  for (int8_t& byte : bytes) byte = static_cast<int8_t>(byte < 0 ? -byte : byte);
  return load_int(bytes);
}

// Adds to each lane of `sum` the dot product of the int8 or int16 in that lane of `a` and `b`.
template <typename A, typename B>
SKIPSTONE_INLINE I dot(I sum, I a, I b) {
  constexpr int kParts = 4 / sizeof(A);
  A x[kLanes * kParts];
  B y[kLanes * kParts];
  std::memcpy(x, a.v, sizeof x);
  std::memcpy(y, b.v, sizeof y);
  return lanewise<I>([&](int i) {
    auto total = static_cast<uint32_t>(sum.v[i]);
    for (int j = i * kParts; j < (i + 1) * kParts; ++j) total += static_cast<uint32_t>(x[j] * y[j]);
    return static_cast<int32_t>(total);
  });
}
SKIPSTONE_INLINE I dot_int16(I sum, I a, I b) { return dot<int16_t, int16_t>(sum, a, b); }
// The same, for a sum that lives in memory.
SKIPSTONE_INLINE void add_dot_int16(I* total, I a, I b) { *total = dot_int16(*total, a, b); }
SKIPSTONE_INLINE I dot_int8(I sum, I u8, I s8) { return dot<uint8_t, int8_t>(sum, u8, s8); }
// The same two from a sum of zero, which saves x86 an addition.
SKIPSTONE_INLINE I dot_int16(I a, I b) { return dot_int16(splat_int(0), a, b); }
SKIPSTONE_INLINE I dot_int8(I u8, I s8) { return dot_int8(splat_int(0), u8, s8); }

}  // namespace skipstone::SKIPSTONE_ISA
