// The q4 and q6 formats: q8 codes stored in fewer bits. The scales, activations and integer sums
// are those of q8.h, and no code is over 64 in magnitude, so its bounds always hold.
//
// A rotated row is close to Gaussian, so one scale serves all of it. A q4 code picks one of the 16
// Lloyd-Max levels of a Gaussian. A q6 code is any integer from -32 to 31.
//
// Layout: the 4 vectors of a strip that cover one group of 16 inputs are stored in 2 or 3.
//   q4  Stored vector j has the levels' indexes for vector 2j in its low nibbles, and those for
//       vector 2j + 1 in its high ones.
//   q6  Stored vector j has vector j's codes + 32 in the low 6 bits of its bytes. Its top 2 bits
//       are bits 2j and 2j + 1 of vector 3's.
#pragma once

#include "kernels/q8.h"

namespace skipstone::low_bit {

// One standard deviation is about 23.4.
inline constexpr int8_t kQ4Levels[16] = {-64, -48, -38, -29, -22, -15, -9, -3,
                                         3,   9,   15,  22,  29,  38,  48, 64};
inline constexpr int kQ6Offset = 32;

// The inverse of kQ4Levels.
inline constexpr struct Q4Indexes {
  uint8_t by_level[2 * 64 + 1] = {};
  constexpr Q4Indexes() {
    for (uint8_t i = 0; i < 16; ++i) by_level[kQ4Levels[i] + 64] = i;
  }
  SKIPSTONE_INLINE int operator[](int level) const { return by_level[level + 64]; }
} kQ4Indexes;

// The bytes of a strip that hold one group's weights.
SKIPSTONE_INLINE constexpr int group_bytes(DType type) { return strip_bytes(type, q8::kGroup); }

}  // namespace skipstone::low_bit
