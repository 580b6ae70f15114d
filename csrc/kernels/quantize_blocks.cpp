// Quantizes a row of activations for the block formats, to the records of blocks.h.
#include "isa/vector.h"
#include "kernels/kernels.h"

namespace skipstone::SKIPSTONE_ISA {

void quantize_blocks(const float* x, int depth, uint8_t* out) {
  using blocks::kBlock;
  constexpr int kHalfCenter = center_of(blocks::Range::kCentered, kBlock / 2);
  constexpr int kWholeCenter = center_of(blocks::Range::kCentered, kBlock);
  auto* block = reinterpret_cast<blocks::Activations*>(out);
  for (const float* end = x + depth; x < end; x += kBlock, ++block) {
    const F first = load(x), second = load(x + kLanes);
    // The floor keeps an all-zero block's scale, and its inverse, finite.
    const float largest = reduce_max(max(splat(0x1p-60f), max(abs(first), abs(second))));
    const F inverse = splat(blocks::kMaxActivation / largest);
    const I low = round_to_int(first * inverse), high = round_to_int(second * inverse);
    store_int8(block->codes, low);
    store_int8(block->codes + kLanes, high);
    block->scale = largest * (1.0f / blocks::kMaxActivation);

    // A 16-bit lane takes the first two of every four inputs, or the last two. These sums are
    // exact, and lanes 0 and 2 end with those of the first half, and lanes 8 and 10 the second's.
    const F a = to_float(low), b = to_float(high);
    F sums = select_first(8, a, b) + swap_lanes<8>(select_first(8, b, a));
    sums = sums + swap_lanes<4>(sums);
    uint32_t lanes[kLanes];
    store_int(lanes, round_to_int(sums + swap_lanes<1>(sums)));
    const auto note = [block](int index, uint32_t center, uint32_t lower, uint32_t upper) {
      block->minus_sums[index] = static_cast<float>(static_cast<int32_t>(-lower - upper));
      const uint32_t start = kHasInt8Dot ? -center * (lower + upper)
                                         : (-center * lower & 0xFFFF) | -center * upper << 16;
      block->starts[index] = static_cast<int32_t>(start);
    };
    note(0, kWholeCenter, lanes[0] + lanes[8], lanes[2] + lanes[10]);
    note(1, kHalfCenter, lanes[0], lanes[2]);
    note(2, kHalfCenter, lanes[8], lanes[10]);
  }
}

}  // namespace skipstone::SKIPSTONE_ISA
