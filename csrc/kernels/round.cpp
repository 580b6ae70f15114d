// Rounds a row to q8 codes, with the finest scale that obeys the bounds in q8.h.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// Given two vectors of a group added together, the sum over the half that each lane belongs to.
SKIPSTONE_INLINE F sum_halves(F v) {
  v = v + exchange<8>(v);
  v = v + exchange<4>(v);
  return v + exchange<1>(v);
}

float finest_scale(const float* x, int depth, const q8::Limits& limits) {
  // The floor keeps an empty row's scale, and its inverse, finite.
  F code = splat(0x1p-60f), pair = splat(0), energy = splat(0);
  for (int i = 0; i < depth; i += q8::kGroup) {
    const F a = load(x + i), b = load(x + i + kLanes);
    code = max(code, max(abs(a), abs(b)));
    pair = max(pair, max(abs(a + exchange<1>(a)), abs(b + exchange<1>(b))));
    energy = max(energy, sum_halves(fma(a, a, b * b)));
  }
  const F by_length = splat(__builtin_sqrtf(max_lane(energy)) / limits.half_length);
  return max_lane(max(max(code / splat(limits.code), pair / splat(limits.pair)), by_length));
}

}  // namespace

float round_token(const float* x, int depth, uint8_t* groups) {
  const float scale = finest_scale(x, depth, q8::kTokenLimits);
  const F inverse = splat(1.0f / scale);
  uint32_t row_offset = 0;
  for (int i = 0; i < depth; i += q8::kGroup, groups += q8::kGroupBytes) {
    const I a = round_to_int(load(x + i) * inverse);
    const I b = round_to_int(load(x + i + kLanes) * inverse);
    store_int8(groups, a);
    store_int8(groups + kLanes, b);
    uint32_t sums[kLanes];
    store_int(sums, round_to_int(sum_halves(to_float(a) + to_float(b))));
    const uint16_t offsets[2] = {static_cast<uint16_t>(0u - sums[0] * q8::kWeightOffset),
                                 static_cast<uint16_t>(0u - sums[2] * q8::kWeightOffset)};
    __builtin_memcpy(groups + q8::kGroup, offsets, sizeof offsets);
    row_offset -= (sums[0] + sums[2]) * q8::kWeightOffset;
  }
  __builtin_memcpy(groups, &row_offset, sizeof row_offset);
  return scale;
}

float round_weights(const float* x, int depth, int8_t* codes) {
  const float scale = finest_scale(x, depth, q8::kWeightLimits);
  const F inverse = splat(1.0f / scale);
  for (int i = 0; i < depth; i += kLanes) {
    store_int8(codes + i, round_to_int(load(x + i) * inverse));
  }
  return scale;
}

}  // namespace skipstone::SKIPSTONE_ISA
