// The q8 format: int8 codes in -127 to 127, with one scale for each weight row and each token.
//
// Weights: a strip is 16 output channels. Each of its 64-byte vectors holds 4 consecutive inputs of
// all 16, as code + 128. A channel keeps its own lane, so no product needs a horizontal sum.
//
// Without VNNI, x86 multiplies bytes into 16-bit lanes. Widening every product to 32 bits, and
// moving signs about so that none saturates, takes 4 instructions a vector. Summing a group of 16
// inputs in 16 bits first takes 2.5. A half of a group is the 8 codes that meet in one 16-bit lane:
// the first two of every four, or the last two. Three bounds make its sum exact:
//   1. A token's codes 2i and 2i + 1 sum to at most 128 in size. So a pair's product with two
//      offset weights is at most 255 * 128 = 32,640, and vpmaddubsw never saturates.
//   2. A half of a token has a Euclidean length of at most 179.
//   3. A half of a weight row has one of at most 183. So by Cauchy-Schwarz the true sum is at most
//      32,757, and whatever wrapped on the way has unwrapped by the end.
// Rotated rows are close to Gaussian, so the third bound hardly coarsens a weight's scale. About
// one half of a token in 20 would break the first two. Such a half is rounded to even codes, on
// every instruction set. The 16-bit kernels store them halved, which obeys both bounds, and double
// the sum as they widen it, which costs nothing.
#pragma once

#include "kernels/dtype.h"

namespace skipstone::q8 {

inline constexpr int kGroup = 16;
inline constexpr int kWeightOffset = 128;
inline constexpr int kMaxPairSum = 128, kMaxActivationNorm = 179, kMaxWeightNorm = 183;

// The largest depth whose sum cannot overflow 32 bits.
inline constexpr int kMaxDepth = 1 << 17;

// A token as the 16-bit kernels read it is a row of these. The others read its bare codes, and then
// one int32 that holds -128 * (their sum), or 0 where the weights lose their offset as they load.
struct Group {
  int8_t codes[kGroup];
  int16_t offsets[2];  // -128 * (each half's sum), modulo 2^16, which cancels the weights' offset.
  int16_t factors[2];  // 1, or 2 for a half that is stored halved.
};

// Room for a token in either form. An odd number of cache lines keeps rows out of each other's
// sets.
SKIPSTONE_INLINE constexpr int activation_bytes(int depth) {
  return (ceil_div(depth / kGroup * sizeof(Group), kVectorBytes) | 1) * kVectorBytes;
}

}  // namespace skipstone::q8
