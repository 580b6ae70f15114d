// Quantizes a row to q8 codes that obey the bounds in q8.h, which also defines a "half".
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// Under 127, so that half of it rounds to 63 and not 64.
constexpr float kMaxCode = 126.9f;
// Rounding adds at most sqrt(8) / 2 to a half's norm.
constexpr float kMaxUnroundedNorm = q8::kMaxWeightNorm - 1.5f;

// In each lane, the sum over the half that the lane belongs to.
SKIPSTONE_INLINE F sum_halves(F v) {
  v = v + swap_lanes<8>(v);
  v = v + swap_lanes<4>(v);
  return v + swap_lanes<1>(v);
}

constexpr float kMaxSquaredNorm = q8::kMaxActivationNorm * q8::kMaxActivationNorm;

// Terms whose sum over a half exceeds `kMaxSquaredNorm` exactly if its codes break a bound. A pair
// that is too large is charged as a norm that is too large, so one exact sum tests both.
SKIPSTONE_INLINE F bound_terms(F codes) {
  const F excess = max(abs(codes + swap_lanes<1>(codes)) - splat(q8::kMaxPairSum), splat(0));
  return fma(excess, splat(kMaxSquaredNorm), codes * codes);
}

SKIPSTONE_INLINE F round_nearest(F v) {
  return (v + splat(kRoundingShift)) - splat(kRoundingShift);
}

float absmax_scale(const float* x, int depth) {
  // The floor keeps an all-zero row's scale, and its inverse, finite.
  F even = splat(0x1p-60f), odd = even;
  for (int i = 0; i < depth; i += 2 * kLanes) {
    even = max(even, abs(load(x + i)));
    odd = max(odd, abs(load(x + i + kLanes)));
  }
  return reduce_max(max(even, odd)) / kMaxCode;
}

}  // namespace

float quantize_activations(const float* x, int depth, uint8_t* out) {
  const float scale = absmax_scale(x, depth);
  const F inverse = splat(1.0f / scale);
  F total = splat(0);
  for (int start = 0; start < depth; start += kTile) {
    // A group's steps form one dependency chain, so 4 groups are interleaved to hide its latency.
    constexpr int kGroups = kTile / q8::kGroup;
    const auto step = [](auto body) { for_each_cell<1, kGroups>([&](int, int g) { body(g); }); };
    F v[kGroups], halved[kGroups], codes[kGroups];
    step([&](int g) { v[g] = load(x + start + g * q8::kGroup) * inverse; });
    step([&](int g) { codes[g] = round_nearest(v[g]); });
    step([&](int g) { halved[g] = bound_terms(codes[g]); });
    step([&](int g) { halved[g] = sum_halves(halved[g]); });
    step([&](int g) {
      halved[g] = min(max(halved[g] - splat(kMaxSquaredNorm), splat(0)), splat(1));
    });
    step([&](int g) { codes[g] = round_nearest(v[g] * fma(halved[g], splat(-0.5f), splat(1))); });
    if constexpr (kHasInt8Dot) {
      step([&](int g) {
        const F whole = fma(codes[g], halved[g], codes[g]);
        store_int8(out + start + g * q8::kGroup, round_to_int(whole));
        total = total + whole;
      });
    } else {
      auto* groups = reinterpret_cast<q8::Group*>(out) + start / q8::kGroup;
      step([&](int g) { store_int8(groups[g].codes, round_to_int(codes[g])); });
      step([&](int g) { codes[g] = sum_halves(codes[g]); });
      step([&](int g) {
        // Lanes 0 and 2 carry the halves' sums, and lanes 4 and 6 their factors.
        uint32_t lanes[kLanes];
        store_int(lanes, round_to_int(select_first(4, codes[g], halved[g] + splat(1))));
        for (int half = 0; half < 2; ++half) {
          groups[g].offsets[half] = static_cast<int16_t>(0u - lanes[2 * half] * q8::kWeightOffset);
          groups[g].factors[half] = static_cast<int16_t>(lanes[4 + 2 * half]);
        }
      });
    }
  }
  if constexpr (kHasInt8Dot) {
    uint32_t lanes[kLanes], offset = 0;
    store_int(lanes, round_to_int(total));
    for (uint32_t sum : lanes) offset -= sum * kByteOffset;
    __builtin_memcpy(out + depth, &offset, sizeof offset);
  }
  return scale;
}

float quantize_weights(const float* x, int depth, int8_t* codes) {
  F squared_norm = splat(0);
  for (int i = 0; i < depth; i += q8::kGroup) {
    squared_norm = max(squared_norm, sum_halves(load(x + i) * load(x + i)));
  }
  const float by_norm = __builtin_sqrtf(reduce_max(squared_norm)) / kMaxUnroundedNorm;
  const float by_absmax = absmax_scale(x, depth);
  const float scale = by_norm > by_absmax ? by_norm : by_absmax;
  const F inverse = splat(1.0f / scale);
  for (int i = 0; i < depth; i += kLanes) {
    store_int8(codes + i, round_to_int(load(x + i) * inverse));
  }
  return scale;
}

}  // namespace skipstone::SKIPSTONE_ISA
