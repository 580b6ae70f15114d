// Rounds queries, keys and values to int16, and writes a token into its page; see kv.h.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

// Rounds `x` so that `size` becomes the full scale, and returns what one code is worth.
float round_to_size(const float* x, int dim, float size, int16_t* codes) {
  // The floor keeps an empty row's scale, its inverse and its products normal numbers.
  const float scale = (size < 0x1p-24f ? 0x1p-24f : size) / kv::kFullScale;
  const F inverse = splat(1.0f / scale);
  for (int i = 0; i < dim; i += kLanes) store_int16(codes + i, round_to_int(load(x + i) * inverse));
  return scale;
}

}  // namespace

float round_head(const float* x, int dim, int16_t* codes) {
  F energy = splat(0);
  for (int i = 0; i < dim; i += kLanes) energy = fma(load(x + i), load(x + i), energy);
  return round_to_size(x, dim, __builtin_sqrtf(sum_lanes(energy)), codes);
}

void store_kv(const float* key, const float* value, int dim, int slot, uint8_t* chunk) {
  alignas(64) int16_t codes[kv::kMaxDim];
  reinterpret_cast<float*>(chunk + kv::key_scales_offset(dim))[slot] = round_head(key, dim, codes);
  uint8_t* keys = chunk + slot / kLanes * (dim / 2) * kVectorBytes + slot % kLanes * 4;
  for (int pair = 0; pair < dim / 2; ++pair) {
    __builtin_memcpy(keys + pair * kVectorBytes, codes + 2 * pair, 4);
  }

  F size = splat(0);
  for (int i = 0; i < dim; i += kLanes) size = max(size, abs(load(value + i)));
  reinterpret_cast<float*>(chunk + kv::value_scales_offset(dim))[slot] =
      round_to_size(value, dim, max_lane(size), codes);
  uint8_t* values = chunk + kv::values_offset(dim) + slot / 2 * kVectorBytes + slot % 2 * 2;
  for (int i = 0; i < dim; i += kLanes, values += kv::kPageTokens / 2 * kVectorBytes) {
    SKIPSTONE_UNROLL for (int j = 0; j < kLanes; ++j) {
      __builtin_memcpy(values + 4 * j, codes + i + j, 2);
    }
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
