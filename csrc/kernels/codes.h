// Loads a strip's vectors, in any of the integer formats, as `dot_int8` takes them; see low_bit.h.
#pragma once

#include "isa/vector.h"
#include "kernels/low_bit.h"

namespace skipstone::SKIPSTONE_ISA {

SKIPSTONE_INLINE I splat_byte(uint8_t x) {
  return splat_int(static_cast<int32_t>(x * 0x01010101u));
}

// The `step`th of the 4 vectors of the group that is stored at `group`.
template <DType Type>
SKIPSTONE_INLINE I load_codes(const uint8_t* group, int step) {
  const auto stored = [group](int j) { return load_int(group + j * kVectorBytes); };
  if constexpr (Type == DType::kQ8) {
    if constexpr (kByteOffset == q8::kWeightOffset) return stored(step);
    return add_bytes(stored(step), splat_byte(q8::kWeightOffset - kByteOffset));
  } else if constexpr (Type == DType::kQ4) {
    alignas(16) static constexpr struct Table {
      uint8_t of[16];
      constexpr Table() : of() {
        for (int i = 0; i < 16; ++i) of[i] = low_bit::kQ4Levels[i] + kByteOffset;
      }
    } kTable;
    const I pair = stored(step / 2);
    return lookup_bytes(kTable.of, (step % 2 ? shift_right<4>(pair) : pair) & splat_byte(15));
  } else {
    const I offset = splat_byte(static_cast<uint8_t>(kByteOffset - low_bit::kQ6Offset));
    if (step < 3) return add_bytes(stored(step) & splat_byte(63), offset);
    const I top = splat_byte(0xC0);
    const I low = shift_right<2>(stored(0) & top) + (stored(1) & top);
    return add_bytes(shift_right<2>(shift_right<2>(low) + (stored(2) & top)), offset);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
