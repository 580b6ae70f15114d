#include "quantize/block_rows.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include "runtime/require.h"

namespace skipstone {
namespace {

using blocks::ChunkLayout, blocks::Format, blocks::kBlock, blocks::kChunk, blocks::Range,
    blocks::ScaleType;

constexpr int kBlockWords = kBlock / 4;
constexpr uint32_t kEachByte = 0x01010101;

// Calls `body(vector, code_bit, bits, stored_vector, stored_bit)` for each run of bits that is
// stored in one piece, among the 8 vectors of a block's codes.
template <int Bits>
SKIPSTONE_INLINE void for_each_field(auto body) {
  _Pragma("GCC unroll 8") for (int j = 0; j < kBlockWords; ++j) {
    if constexpr (Bits == 6) {
      if (j % 4 < 3) body(j, 0, 6, j / 4 * 3 + j % 4, 0);
      for (int i = 0; j % 4 == 3 && i < 3; ++i) body(j, 2 * i, 2, j / 4 * 3 + i, 6);
    } else {
      constexpr int kLow = Bits & ~1;
      body(j, 0, kLow, j * kLow / 8, j * kLow % 8);
      if (Bits > kLow) body(j, kLow, 1, kLow, j);
    }
  }
}

constexpr uint32_t move_field(uint32_t word, int from, int bits, int to) {
  return (word >> from & ((1u << bits) - 1) * kEachByte) << to;
}

// These two move one channel's block of codes. `lane` is its word in the first stored vector.
template <int Bits>
void write_block(const uint8_t* codes, uint8_t* lane) {
  uint32_t words[kBlockWords], stored[Bits] = {};
  std::memcpy(words, codes, kBlock);
  for_each_field<Bits>([&](int j, int code_bit, int bits, int vector, int stored_bit) {
    stored[vector] |= move_field(words[j], code_bit, bits, stored_bit);
  });
  for (int j = 0; j < Bits; ++j) std::memcpy(lane + j * kVectorBytes, stored + j, 4);
}

template <int Bits>
void read_block(const uint8_t* lane, uint8_t* codes) {
  uint32_t words[kBlockWords] = {}, stored[Bits];
  for (int j = 0; j < Bits; ++j) std::memcpy(stored + j, lane + j * kVectorBytes, 4);
  for_each_field<Bits>([&](int j, int code_bit, int bits, int vector, int stored_bit) {
    words[j] |= move_field(stored[vector], stored_bit, bits, code_bit);
  });
  std::memcpy(codes, words, kBlock);
}

// By the number of bits.
constexpr void (*kWriteBlock[])(const uint8_t*, uint8_t*) = {
    nullptr,        nullptr,        write_block<2>, write_block<3>, write_block<4>,
    write_block<5>, write_block<6>, nullptr,        write_block<8>};
constexpr void (*kReadBlock[])(const uint8_t*, uint8_t*) = {
    nullptr,       nullptr,       read_block<2>, read_block<3>, read_block<4>,
    read_block<5>, read_block<6>, nullptr,       read_block<8>};

float read_scale(ScaleType type, const uint8_t* p) {
  if (type == ScaleType::kE8M0) return std::ldexp(1.0f, *p - 128);
  uint32_t bits = 0;
  std::memcpy(&bits, p, size_of(type));
  if (type == ScaleType::kF32) return std::bit_cast<float>(bits);
  return type == ScaleType::kF16 ? from_f16(bits) : from_bf16(bits);
}

// The longest runs that divide a chunk, and each lie within one run of `length` inputs.
int log2_stored_length(int length, int inputs) {
  return std::countr_zero(
      static_cast<unsigned>(length >= inputs ? kChunk : std::gcd(length, kChunk)));
}

void pack_row(const BlockScheme& s, const Format& f, const BlockRows& w, int inputs, size_t row,
              uint8_t* chunk) {
  const int lane = row % kLanes, size = size_of(f.scale_type), depth = round_up(inputs, kTile);
  const size_t superblocks = ceil_div(inputs, s.superblock), groups = ceil_div(inputs, s.group);
  for (int start = 0; start < inputs; start += kChunk) {
    const ChunkLayout at = f.chunk(min_int(kChunk, depth - start));
    const int length = min_int(kChunk, inputs - start);
    for (int i = 0; i << f.log2_superblock < length; ++i) {
      const size_t from = row * superblocks + (start + (i << f.log2_superblock)) / s.superblock;
      uint8_t* to = chunk + (i * kLanes + lane) * size;
      std::memcpy(to, w.scales + from * size, size);
      if (f.has_min) std::memcpy(to + at.min_scales, w.min_scales + from * size, size);
    }
    for (int i = 0; i << f.log2_group < length; ++i) {
      const size_t from = row * groups + (start + (i << f.log2_group)) / s.group;
      uint8_t* to = chunk + i * kLanes + lane;
      if (f.has_multipliers) to[at.multipliers] = w.multipliers[from];
      if (f.has_min_multipliers) {
        to[at.min_multipliers] |= w.min_multipliers[from] << 4 * f.multipliers_share_bytes;
      }
    }
    uint8_t codes[kChunk] = {};
    std::copy_n(w.codes + row * inputs + start, length, codes);
    for (int i = 0; i * kBlock < length; ++i) {
      kWriteBlock[f.bits](codes + i * kBlock,
                          chunk + at.codes + i * f.bits * kVectorBytes + lane * 4);
    }
    chunk += at.bytes;
  }
}

}  // namespace

Format block_format(const BlockScheme& s, int inputs) {
  require(inputs > 0 && inputs <= q8::kMaxDepth, "the depth is out of range");
  require(s.bits >= 2 && s.bits <= 8 && (s.table.empty() || (s.bits == 4 && s.table.size() == 16)),
          "the codes have no such width");
  require(s.group > 0 && (s.group % 16 == 0 || s.group == inputs) && s.superblock >= s.group &&
              s.superblock % s.group == 0 && s.superblock <= q8::kMaxDepth,
          "the groups do not divide");
  require(s.has_min || !s.min_multiplier_bits, "min multipliers need min scales");
  Format f{};
  f.log2_group = log2_stored_length(s.group, inputs);
  f.log2_superblock = log2_stored_length(s.superblock, inputs);
  f.zero = s.zero;
  // The kernel has a decoder for each width and step that published models use. The few other
  // cases borrow one: they take the next width, the shorter step or a table.
  const bool short_groups = f.log2_group == 4;
  f.bits = s.bits == 7 || (s.bits == 5 && short_groups) ? s.bits + 1 : s.bits;
  f.step = short_groups || f.bits < 4 || f.bits == 6 ? 16 : kBlock;
  f.range = f.bits <= 4 ? Range::kSmall : f.bits <= 6 ? Range::kCentered : Range::kWide;
  if (!s.table.empty()) {
    const auto [low, high] = std::ranges::minmax(s.table);
    const bool narrow = std::max(-low, high) <= center_of(Range::kCentered, f.step);
    require(narrow || (f.step == kBlock && low >= INT8_MIN && high <= INT8_MAX),
            "a table's values are too large for its groups");
    f.has_table = true;
    f.range = narrow ? Range::kCentered : Range::kWide;
    f.zero = f.center();
    for (int i = 0; i < 16; ++i) f.table[i] = static_cast<uint8_t>(s.table[i] + f.zero);
  } else if (f.bits == 4 && short_groups) {
    f.has_table = true;
    f.range = Range::kCentered;
    std::iota(f.table, f.table + 16, 0);
  }
  f.scale_type = s.scale_type;
  f.has_min = s.has_min;
  f.has_multipliers = s.multiplier_bits > 0;
  f.has_min_multipliers = s.min_multiplier_bits > 0;
  f.multipliers_share_bytes = f.has_multipliers && f.has_min_multipliers &&
                              std::max(s.multiplier_bits, s.min_multiplier_bits) <= 4;
  return f;
}

BlockStrips::BlockStrips(std::vector<BlockScheme> schemes, std::span<const int> choices, int inputs,
                         std::span<const uint8_t> packed)
    : schemes_(std::move(schemes)), inputs_(inputs), packed_(packed) {
  require(!schemes_.empty() && !choices.empty() && choices.size() % kTileStrips == 0,
          "the weights are not whole tiles");
  for (const BlockScheme& scheme : schemes_) formats_.push_back(block_format(scheme, inputs));
  size_t offset = 0;
  for (int choice : choices) {
    require(choice >= -1 && choice < std::ssize(formats_), "there is no such format");
    strips_.push_back({choice < 0 ? nullptr : &formats_[choice], packed.data() + offset});
    if (choice >= 0) offset += formats_[choice].strip_bytes(round_up(inputs, kTile));
    require(offset <= packed.size(), "the strips do not fit");
  }
}

const BlockScheme& BlockStrips::scheme_at(StripPlacement placement, int rows) const {
  const int count = ceil_div(rows, kLanes);
  require(rows > 0 && placement.first >= 0 && placement.step > 0 &&
              placement.of(count - 1) < std::ssize(strips_),
          "the strips do not fit");
  const Format* format = strips_[placement.first].format;
  for (int i = 0; i < count; ++i) {
    require(format && strips_[placement.of(i)].format == format, "the strips differ in format");
  }
  return schemes_[format - formats_.data()];
}

void BlockStrips::pack(Runtime& runtime, const BlockRows& w, StripPlacement placement,
                       uint8_t* packed) const {
  const BlockScheme& scheme = scheme_at(placement, w.rows);
  runtime.pool.parallel_for(ceil_div(w.rows, kLanes), [&](int index, int) {
    const blocks::Strip strip = strips_[placement.of(index)];
    for (int row = index * kLanes; row < min_int(w.rows, (index + 1) * kLanes); ++row) {
      pack_row(scheme, *strip.format, w, inputs_, row, packed + (strip.data - packed_.data()));
    }
  });
}

void BlockStrips::read_row(int channel, float* out) const {
  const Format& f = *strips_[channel / kLanes].format;
  const uint8_t* chunk = strips_[channel / kLanes].data;
  const int lane = channel % kLanes, depth = round_up(inputs_, kTile);
  for (int start = 0; start < inputs_; start += kChunk) {
    const ChunkLayout at = f.chunk(min_int(kChunk, depth - start));
    const int length = min_int(kChunk, inputs_ - start);
    uint8_t codes[kChunk];
    for (int i = 0; i * kBlock < length; ++i) {
      kReadBlock[f.bits](chunk + at.codes + i * f.bits * kVectorBytes + lane * 4,
                         codes + i * kBlock);
    }
    for (int k = 0; k < length; k += f.step) {
      const uint8_t* scales =
          chunk + ((k >> f.log2_superblock) * kLanes + lane) * size_of(f.scale_type);
      const uint8_t* bytes = chunk + (k >> f.log2_group) * kLanes + lane;
      const bool shared = f.multipliers_share_bytes;
      float scale = read_scale(f.scale_type, scales);
      float min = f.has_min ? read_scale(f.scale_type, scales + at.min_scales) : 0;
      if (f.has_multipliers) {
        scale *= shared ? bytes[at.multipliers] & 15 : static_cast<int8_t>(bytes[at.multipliers]);
      }
      if (f.has_min_multipliers) min *= bytes[at.min_multipliers] >> 4 * shared;
      for (int i = k; i < min_int(k + f.step, length); ++i) {
        out[start + i] = scale * ((f.has_table ? f.table[codes[i]] : codes[i]) - f.zero) - min;
      }
    }
    chunk += at.bytes;
  }
}

}  // namespace skipstone
