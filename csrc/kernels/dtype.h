// The types in which weights are stored.
#pragma once

#include "isa/common.h"

namespace skipstone {

enum class DType { kF32, kBF16, kF16, kQ8, kQ6, kQ4 };

// A quantized type holds integer codes, with a scale for each row.
SKIPSTONE_INLINE constexpr bool is_quantized(DType type) { return type >= DType::kQ8; }
SKIPSTONE_INLINE constexpr int bits_of(DType type) {
  constexpr int kBits[] = {32, 16, 16, 8, 6, 4};
  return kBits[static_cast<int>(type)];
}
// In bytes, so not for q4 or q6.
SKIPSTONE_INLINE constexpr int size_of(DType type) { return bits_of(type) / 8; }
// A strip is 16 output channels.
SKIPSTONE_INLINE constexpr ptrdiff_t strip_bytes(DType type, ptrdiff_t depth) {
  return depth * (kLanes * bits_of(type) / 8);
}

}  // namespace skipstone
