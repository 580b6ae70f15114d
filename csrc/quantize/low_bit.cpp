#include "kernels/low_bit.h"

#include <algorithm>

namespace skipstone::low_bit {
namespace {

int q4_index(int8_t code) {
  return static_cast<int>(std::lower_bound(kQ4Levels, kQ4Levels + 15, code) - kQ4Levels);
}

// The same byte of each of a group's vectors holds inputs that are 4 apart.
void write_four(DType type, const int8_t* codes, uint8_t* bytes) {
  for (int j = 0; j < group_bytes(type) / kVectorBytes; ++j) {
    int byte = codes[4 * j] + q8::kWeightOffset;
    if (type == DType::kQ4) byte = q4_index(codes[8 * j]) | q4_index(codes[8 * j + 4]) << 4;
    if (type == DType::kQ6)
      byte = (codes[4 * j] + kQ6Offset) | ((codes[12] + kQ6Offset) >> 2 * j & 3) << 6;
    bytes[j * kVectorBytes] = static_cast<uint8_t>(byte);
  }
}

int read_one(DType type, const uint8_t* bytes, int vector) {
  const auto at = [bytes](int j) { return bytes[j * kVectorBytes]; };
  if (type == DType::kQ8) return at(vector) - q8::kWeightOffset;
  if (type == DType::kQ4) return kQ4Levels[at(vector / 2) >> vector % 2 * 4 & 15];
  if (vector < 3) return (at(vector) & 63) - kQ6Offset;
  return (at(0) >> 6 | at(1) >> 6 << 2 | at(2) >> 6 << 4) - kQ6Offset;
}

}  // namespace

void write_codes(DType type, const int8_t* codes, int depth, int lane, uint8_t* strip) {
  for (int k = 0; k < depth; k += q8::kGroup, strip += group_bytes(type)) {
    for (int i = 0; i < 4; ++i) write_four(type, codes + k + i, strip + lane * 4 + i);
  }
}

void read_codes(DType type, const uint8_t* strip, int depth, int lane, int8_t* codes) {
  for (int k = 0; k < depth; k += q8::kGroup, strip += group_bytes(type)) {
    for (int i = 0; i < q8::kGroup; ++i) {
      codes[k + i] = static_cast<int8_t>(read_one(type, strip + lane * 4 + i % 4, i / 4));
    }
  }
}

}  // namespace skipstone::low_bit
