// The q8 format: int8 codes with one scale for each weight row and one for each token.
//
// Weights: a strip is 16 output channels. Each of its 64-byte vectors holds 4 consecutive inputs of
// all 16, as code + 128. A channel keeps its own lane, so no product needs a horizontal sum.
//
// Tokens: each group of 32 signed codes is followed by two int16, one for each of its halves, which
// hold -128 * (the half's sum) modulo 2^16 and so cancel the weights' offset. A half is the 16
// codes that meet in one 16-bit lane: the first two of every four, or the last two. After the last
// group, one int32 holds -128 * (the row's sum), which does the same where lanes are 32 bits wide.
//
// Bounds: without VNNI, x86 multiplies bytes into 16-bit lanes. Widening every product to 32 bits,
// and moving signs about so that none saturates, takes 4 instructions a vector. Choosing scales so
// that the codes obey three bounds brings that to 2.25:
//   1. Every code lies in -127 to 127.
//   2. A token's codes 2i and 2i + 1 sum to at most 128 in size. So a pair's product with two
//      offset weights is at most 255 * 128 = 32,640, and vpmaddubsw never saturates.
//   3. A half's Euclidean length is at most 200 for weights and 163 for tokens. So by
//      Cauchy-Schwarz its true sum is at most 32,600, and whatever wrapped on the way unwraps.
// Rotated rows are close to Gaussian, and for them the bounds cost about a quarter of a bit.
#pragma once

#include "common.h"

namespace skipstone::q8 {

inline constexpr int kGroup = 32;
inline constexpr int kGroupBytes = kGroup + 4;
inline constexpr int kWeightOffset = 128;

// What a row's scaled values must obey for its codes to obey the bounds. Rounding adds up to 1 to
// a pair's sum and 2 to a half's length; a little more is kept for the error of the scale itself.
struct Limits {
  float code, pair, half_length;
};
inline constexpr Limits kWeightLimits{127.0f, 254.0f, 197.9f};
inline constexpr Limits kTokenLimits{127.0f, 127.9f, 160.9f};

// The largest depth whose sum of groups cannot overflow 32 bits.
inline constexpr int kMaxDepth = 1 << 19;

SKIPSTONE_INLINE constexpr int token_bytes(int depth) { return depth / kGroup * kGroupBytes + 4; }

}  // namespace skipstone::q8
