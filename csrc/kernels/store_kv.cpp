// Rounds queries, keys and values, and writes a token into its page; see kv_cache.h.
#include "kernels/hadamard.h"

namespace skipstone::SKIPSTONE_ISA {
namespace {

float length_of(const float* x, int dim) {
  F energy = splat(0);
  for (int i = 0; i < dim; i += kLanes) energy = fma(load(x + i), load(x + i), energy);
  return __builtin_sqrtf(sum_lanes(energy));
}

float largest_size(const float* x, int dim) {
  F size = splat(0);
  for (int i = 0; i < dim; i += kLanes) size = max(size, abs(load(x + i)));
  return max_lane(size);
}

// Done to a query and a key, it multiplies their product by `hadamard_width(dim)`.
const float* rotate(const float* x, int dim, float* out) {
  for (int i = 0; i < dim; i += kLanes) store(out + i, hadamard_of_lanes(load(x + i)));
  join_hadamards(out, dim, kLanes);
  return out;
}

// Rounds `x` so that `size` becomes the full scale, and returns what one code is worth.
template <typename Code>
float round_to_size(const float* x, int dim, float size, Code* codes) {
  // The floor keeps an empty row's scale, its inverse and its products normal numbers.
  const float scale =
      (size < 0x1p-24f ? 0x1p-24f : size) / (sizeof(Code) == 1 ? 127 : kv::kFullScale);
  const F inverse = splat(1.0f / scale);
  for (int i = 0; i < dim; i += kLanes) {
    const I rounded = round_to_int(load(x + i) * inverse);
    if constexpr (sizeof(Code) == 1)
      store_int8(codes + i, rounded);
    else
      store_int16(codes + i, rounded);
  }
  return scale;
}

template <typename Code>
void store_as(const float* key, float key_size, const float* value, int dim, int slot,
              uint8_t* chunk) {
  constexpr int kPair = 2 * sizeof(Code), kVector = kLanes * kPair;
  const kv::Shape shape{dim, sizeof(Code)};
  alignas(64) Code codes[kv::kMaxDim];
  reinterpret_cast<float*>(chunk + shape.key_scales_offset())[slot] =
      round_to_size(key, dim, key_size, codes);
  uint8_t* keys = chunk + slot / kLanes * (dim / 2) * kVector + slot % kLanes * kPair;
  for (int pair = 0; pair < dim / 2; ++pair) {
    __builtin_memcpy(keys + pair * kVector, codes + 2 * pair, kPair);
  }

  reinterpret_cast<float*>(chunk + shape.value_scales_offset())[slot] =
      round_to_size(value, dim, largest_size(value, dim), codes);
  uint8_t* values = chunk + shape.values_offset() + slot / 2 * kVector + slot % 2 * sizeof(Code);
  for (int i = 0; i < dim; i += kLanes, values += kv::kPageTokens / 2 * kVector) {
    SKIPSTONE_UNROLL for (int j = 0; j < kLanes; ++j) {
      __builtin_memcpy(values + kPair * j, codes + i + j, sizeof(Code));
    }
  }
}

}  // namespace

float round_query(const float* x, kv::Shape shape, int16_t* codes) {
  const int dim = shape.dim;
  if (shape.code_bytes == 2) return round_to_size(x, dim, length_of(x, dim), codes);
  alignas(64) float rotated[kv::kMaxDim];
  x = rotate(x, dim, rotated);
  return round_to_size(x, dim, length_of(x, dim), codes) / static_cast<float>(hadamard_width(dim));
}

void store_kv(const float* key, const float* value, kv::Shape shape, int slot, uint8_t* chunk) {
  const int dim = shape.dim;
  if (shape.code_bytes == 2)
    return store_as<int16_t>(key, length_of(key, dim), value, dim, slot, chunk);
  alignas(64) float rotated[kv::kMaxDim];
  key = rotate(key, dim, rotated);
  store_as<int8_t>(key, largest_size(key, dim), value, dim, slot, chunk);
}

}  // namespace skipstone::SKIPSTONE_ISA
