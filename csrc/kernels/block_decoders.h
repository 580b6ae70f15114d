// Unpacks the codes and scales of the block formats; blocks.h gives their layout.
#pragma once

#include "isa/vector.h"
#include "kernels/blocks.h"

namespace skipstone::SKIPSTONE_ISA {

// The `count` bits of each byte from bit `from` on, moved to bit `to`.
SKIPSTONE_INLINE I bit_field(I bytes, int count, int from, int to = 0) {
  if (from > to) bytes = shift_right(bytes, from - to);
  if (from < to) bytes = shift_left(bytes, to - from);
  return bytes & splat_byte(((1 << count) - 1) << to);
}

// The `j`th of the 8 vectors that hold a block's codes as bytes.
template <int Bits>
SKIPSTONE_INLINE I load_block_codes(const uint8_t* block, int j) {
  const auto stored = [block](int index) { return load_int(block + index * kVectorBytes); };
  if constexpr (Bits == 8) {
    return stored(j);
  } else if constexpr (Bits == 4 || Bits == 2) {
    return bit_field(stored(j * Bits / 8), Bits, j * Bits % 8);
  } else if constexpr (Bits == 5 || Bits == 3) {
    return load_block_codes<Bits - 1>(block, j) + bit_field(stored(Bits - 1), 1, j, Bits - 1);
  } else {
    const int first = j / 4 * 3;
    if (j % 4 < 3) return bit_field(stored(first + j % 4), 6, 0);
    const I top = splat_byte(0xC0);
    const I low = shift_right(stored(first) & top, 2) + (stored(first + 1) & top);
    return shift_right(shift_right(low, 2) + (stored(first + 2) & top), 2);
  }
}

// 2^(b - 128). Its bits are (b - 1) << 23, except that the two smallest are denormal.
SKIPSTONE_INLINE F load_e8m0(const uint8_t* p) {
  const I b = load_uint8(p);
  return max(bits_as_float(shift_left(b + splat_int(-1), 23)),
             bits_as_float(shift_left(b + splat_int(1), 21)));
}

// Converts the vectors of scales from `p` up to `end`.
SKIPSTONE_INLINE void load_scales(blocks::ScaleType type, const uint8_t* p, const uint8_t* end,
                                  float* out) {
  using enum blocks::ScaleType;
  const auto convert = [&](int bytes, auto load_one) SKIPSTONE_INLINE_LAMBDA {
    for (; p < end; p += bytes * kLanes, out += kLanes) store(out, load_one());
  };
  if (type == kF16) return convert(2, [&] { return load_f16(p); });
  if (type == kE8M0) return convert(1, [&] { return load_e8m0(p); });
  if (type == kBF16) return convert(2, [&] { return load_bf16(p); });
  convert(4, [&] { return bits_as_float(load_int(p)); });
}

// A vector of each, for each step of a chunk. See "Order" in blocks.h.
struct StepScales {
  static constexpr int kFloats = blocks::kChunk / 16 * kLanes;
  alignas(kVectorBytes) float scales[kFloats], offsets[kFloats];
};

// From the chunk at `data`. The offsets are written only if the format has them.
inline void unpack_scales(const blocks::Format& f, const blocks::ChunkLayout& at,
                          const uint8_t* data, int steps, StepScales& out) {
  const int log2_step = f.step == blocks::kBlock ? 5 : 4;
  const int to_superblock = f.log2_superblock - log2_step, to_group = f.log2_group - log2_step;
  const bool one_to_a_step = to_superblock == 0 && !f.has_multipliers && !f.has_min;
  alignas(kVectorBytes) float buffer[2 * StepScales::kFloats];
  float* stored = one_to_a_step ? out.scales : buffer;
  load_scales(f.scale_type, data, data + at.multipliers, stored);

  // Each loop does one thing, so that none has a branch.
  const auto fill = [steps](float* to, auto value) SKIPSTONE_INLINE_LAMBDA {
    for (int step = 0; step < steps; ++step) store(to + step * kLanes, value(step));
  };
  const float* min_scales = stored + (((steps - 1) >> to_superblock) + 1) * kLanes;
  const auto scale = [=](int step) { return load(stored + (step >> to_superblock) * kLanes); };
  const auto min = [=](int step) { return load(min_scales + (step >> to_superblock) * kLanes); };
  const auto bytes = [=](int start, int step) {
    return data + start + (step >> to_group) * kLanes;
  };
  const int first = at.multipliers, second = at.min_multipliers;
  if (f.multipliers_share_bytes) {
    const I low = splat_int(15);
    fill(out.scales, [=](int s) { return scale(s) * to_float(load_uint8(bytes(first, s)) & low); });
    fill(out.offsets,
         [=](int s) { return min(s) * to_float(shift_right(load_uint8(bytes(first, s)), 4)); });
  } else {
    if (f.has_multipliers) {
      fill(out.scales, [=](int s) { return scale(s) * to_float(load_int8(bytes(first, s))); });
    } else if (!one_to_a_step) {
      fill(out.scales, scale);
    }
    if (f.has_min_multipliers) {
      fill(out.offsets, [=](int s) { return min(s) * to_float(load_uint8(bytes(second, s))); });
    } else if (f.has_min) {
      fill(out.offsets, min);
    }
  }
  if (f.zero == f.center()) return;
  const F shift = splat(static_cast<float>(f.zero - f.center()));
  const auto shifted = [&](int step) { return load(out.scales + step * kLanes) * shift; };
  if (!f.has_min) return fill(out.offsets, shifted);
  fill(out.offsets, [&](int s) { return load(out.offsets + s * kLanes) + shifted(s); });
}

// The same for a whole chunk of a common format, with every loop unrolled and no branch, which
// matters when there are few rows. Each scale is in f16 or e8m0, and each group is one step.
template <int Steps, bool Multipliers, bool Min, bool E8M0 = false>
void unpack_common_scales(const blocks::Format& f, const blocks::ChunkLayout&, const uint8_t* data,
                          int, StepScales& out) {
  constexpr int kScaleBytes = 2 * kLanes;
  const uint8_t* multipliers = data + (Min ? 2 : 1) * kScaleBytes;
  const F first = load_f16(data), second = load_f16(data + kScaleBytes);
  const F shift = splat(static_cast<float>(f.zero - f.center()));
  const auto unpack = [&](bool shifts) SKIPSTONE_INLINE_LAMBDA {
    SKIPSTONE_UNROLL for (int at = 0; at < Steps * kLanes; at += kLanes) {
      const F scale = Multipliers ? first * to_float(load_int8(multipliers + at))
                      : E8M0      ? load_e8m0(data + at)
                                  : load_f16(data + 2 * at);
      store(out.scales + at, scale);
      if constexpr (Min) {
        const F min = second * to_float(load_uint8(multipliers + Steps * kLanes + at));
        store(out.offsets + at, shifts ? min + scale * shift : min);
      } else if (shifts) {
        store(out.offsets + at, scale * shift);
      }
    }
  };
  f.zero == f.center() ? unpack(false) : unpack(true);
}

using UnpackScales = decltype(&unpack_scales);

inline UnpackScales choose_scale_decoder(const blocks::Format& f) {
  using enum blocks::ScaleType;
  if (1 << f.log2_superblock == blocks::kBlock && f.step == blocks::kBlock && !f.has_multipliers &&
      !f.has_min) {
    if (f.scale_type == kF16) return unpack_common_scales<8, false, false>;
    if (f.scale_type == kE8M0) return unpack_common_scales<8, false, false, true>;
  }
  if (1 << f.log2_superblock == blocks::kChunk && 1 << f.log2_group == f.step &&
      f.scale_type == kF16 && f.has_multipliers) {
    if (!f.has_min && f.step == 16) return unpack_common_scales<16, true, false>;
    if (!f.has_min) return unpack_common_scales<8, true, false>;
    const bool own_bytes = f.has_min_multipliers && !f.multipliers_share_bytes;
    if (own_bytes && f.step == 32) return unpack_common_scales<8, true, true>;
  }
  return unpack_scales;
}

}  // namespace skipstone::SKIPSTONE_ISA
