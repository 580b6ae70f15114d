// The block formats: weights that their publisher quantized in groups, run with their own codes.
//
//   weight = (scale * multiplier) * value(code) - (min_scale * min_multiplier)
//
// A superblock of inputs shares the two scales, and a group the two multipliers. Activations are
// int8, with a scale for each block of 32 inputs. A "step" is the 16 or 32 inputs whose products
// are summed as integers, and it lies within one group.
//
// Layout: a strip is 16 output channels, one in each lane, and has a format of its own. It is a
// run of chunks of 256 inputs, of which the last may be shorter. A chunk holds these in order, with
// 16 lanes for each number, and without those that the format lacks:
//   the superblocks' scales, their min_scales, the groups' multipliers, their min_multipliers,
//   and then the codes.
// Multipliers take a byte each, or share one if both fit in 4 bits. Unpacked, a block's codes are 8
// vectors of bytes, each with 4 consecutive inputs of every channel. They are stored in one vector
// for each bit of a code:
//   8, 4, 2  Stored vector j holds the next 1, 2 or 4 of them, from the low bits of its bytes up.
//   5, 3     As 4 and 2, and then a vector whose bit j is the top bit of vector j.
//   6        As q6 in low_bit.h.
//
// Overflow: without VNNI, x86 multiplies unsigned bytes by signed ones and sums in 16-bit lanes,
// each of which takes half of a step's products. Activations are at most 127 in magnitude, and no
// unsigned byte is over 64, so vpmaddubsw never saturates. The sums fit in one of three ways:
//   kSmall     Codes are at most 15, and 16 * 15 * 127 = 30,480.
//   kCentered  A sum starts at -center * (its activations' sum), where the center is 16 for a step
//              of 32, and 32 for a step of 16. Codes are at most twice that, so the sum ends within
//              16 * 16 * 127 = 8 * 32 * 127 = 32,512, and any wraparound on the way cancels.
//   kWide      Codes take a whole byte, and their center is 128. They are multiplied as two digits:
//              the top 5 or 6 bits as kCentered, and the others as kSmall.
//
// Order: a step adds x_scale * (scale * sum - offset * x_sum) to its output, from the first step to
// the last. `sum` is the exact sum of (code - center) * x, and `offset` is minus the weight of a
// code at the center.
#pragma once

#include "kernels/dtype.h"

namespace skipstone::blocks {

inline constexpr int kBlock = 32, kChunk = 256;
inline constexpr int kMaxActivation = 127;

enum class ScaleType { kF16, kBF16, kF32, kE8M0 };  // Byte b of e8m0 stands for 2^(b - 128).
enum class Range { kSmall, kCentered, kWide };

SKIPSTONE_INLINE constexpr int size_of(ScaleType type) {
  return type == ScaleType::kE8M0 ? 1 : type == ScaleType::kF32 ? 4 : 2;
}
SKIPSTONE_INLINE constexpr int center_of(Range range, int step) {
  return range == Range::kSmall ? 0 : range == Range::kWide ? 128 : step == kBlock ? 16 : 32;
}

// Where the parts of a chunk start, in bytes. The scales are first.
struct ChunkLayout {
  int min_scales, multipliers, min_multipliers, codes, bytes;
};

// Made by `block_format` in quantize/block_rows.h.
struct Format {
  int bits;  // 2, 3, 4, 5, 6 or 8.
  int step;
  Range range;
  int log2_group, log2_superblock;  // Neither is longer than a chunk.
  ScaleType scale_type;
  bool has_table, has_multipliers, has_min, has_min_multipliers, multipliers_share_bytes;
  int zero;  // value(code) is code - zero, or table[code] - zero.
  uint8_t table[16];

  SKIPSTONE_INLINE int center() const { return center_of(range, step); }
  SKIPSTONE_INLINE bool has_offset() const { return has_min || zero != center(); }

  // Of a chunk of that many inputs, which are whole blocks.
  SKIPSTONE_INLINE ChunkLayout chunk(int inputs) const {
    const int scales = (((inputs - 1) >> log2_superblock) + 1) * kLanes * size_of(scale_type);
    const int groups = (((inputs - 1) >> log2_group) + 1) * kLanes;
    const int multipliers = has_min ? 2 * scales : scales;
    const int mins = multipliers + (has_multipliers && !multipliers_share_bytes ? groups : 0);
    const int codes = mins + (has_min_multipliers ? groups : 0);
    return {scales, multipliers, mins, codes, codes + inputs / kBlock * bits * kVectorBytes};
  }
  SKIPSTONE_INLINE int strip_bytes(int depth) const {
    return depth / kChunk * chunk(kChunk).bytes + chunk(depth % kChunk).bytes;
  }
};

struct Strip {
  const Format* format;  // Null for a strip that only pads a tile, and takes no memory.
  const uint8_t* data;
};

// A row of activations is a run of these, one cache line each. They suit every format.
struct alignas(kVectorBytes) Activations {
  int8_t codes[kBlock];
  float scale;
  // For the whole block, then for each half of it: minus the codes' sum, and what a kCentered sum
  // starts at. That is two int16 on an ISA that sums in 16 bits, and one int32 on the others.
  float minus_sums[3];
  int32_t starts[3];
};

// An odd number of cache lines avoids cache set conflicts.
SKIPSTONE_INLINE constexpr int activation_bytes(int depth) {
  return (depth / kBlock | 1) * sizeof(Activations);
}

}  // namespace skipstone::blocks
