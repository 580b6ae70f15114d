// The matmul on f32, bf16 and f16 weights.
#include <bit>
#include <cstring>

#include "tests/matmul_reference.h"

namespace skipstone::test {
namespace {

double decode(DType type, uint32_t bits) {
  if (type == DType::kF32) return std::bit_cast<float>(bits);
  const int fraction_bits = type == DType::kF16 ? 10 : 7, bias = type == DType::kF16 ? 15 : 127;
  const int fraction = bits % (1 << fraction_bits), exponent = (bits & 0x7FFF) >> fraction_bits;
  const double size =
      exponent == 0 ? std::ldexp(fraction, 1 - bias - fraction_bits)
                    : std::ldexp(fraction + (1 << fraction_bits), exponent - bias - fraction_bits);
  return bits & 0x8000 ? -size : size;
}

uint32_t random_weight(DType type) {
  const auto single = std::bit_cast<uint32_t>(static_cast<float>(random_normal()));
  if (type == DType::kF16) return (single >> 16 & 0x8000) | (0x3000 + random_below(0x1000));
  return type == DType::kF32 ? single : single >> 16;
}

struct Weights {
  DType type;
  int depth;
  std::vector<double> values;
  Array<uint8_t> packed;

  template <typename Bits>
  Weights(DType type, int channels, int depth, Bits bits_at) : type(type), depth(depth) {
    packed.resize(channels * depth * size_of(type));
    for (int i = 0; i < channels * depth; ++i) {
      const uint32_t bits = bits_at(i);
      const int channel = i / depth, place = (channel / 16 * depth + i % depth) * 16 + channel % 16;
      std::memcpy(&packed[place * size_of(type)], &bits, size_of(type));
      values.push_back(decode(type, bits));
    }
  }

  MatmulArgs matmul_args(const Floats& x) const {
    return {.type = type,
            .weights = packed.data(),
            .depth = depth,
            .x = reinterpret_cast<const uint8_t*>(x.data())};
  }
};

KERNEL_TEST(matmul_float_matches_the_sums_in_double) {
  for (DType type : {DType::kF32, DType::kBF16, DType::kF16}) {
    for (int rows : kRowCounts) {
      const int depth = kTile * (1 + random_below(3)), tiles = 1 + random_below(2);
      const int height = rows + random_below(3);
      describe("type %d, %d rows, depth %d", static_cast<int>(type), rows, depth);
      const Weights w(type, tiles * kTile, depth, [&](int) { return random_weight(type); });
      // The larger inputs drive SiLU far into both of its tails.
      const Floats x = random_floats(height * depth, rows % 2 ? 0.2 : 100);
      const auto sum = [&](int row, int channel) {
        Sum total{0, 0};
        for (int k = 0; k < depth; ++k) {
          total.value += w.values[channel * depth + k] * x[row * depth + k];
          total.error += std::fabs(total.value) * 2 * kRounding;
        }
        return total;
      };
      check_matmul(kernels.matmul_float, w.matmul_args(x), tiles, height, rows, sum);
    }
  }
}

KERNEL_TEST(matmul_float_reads_every_finite_16_bit_weight_exactly) {
  constexpr int kChannels = 65536 / kTile;
  Floats identity(kTile * kTile), y(kTile * kChannels);
  for (int k = 0; k < kTile; ++k) identity[k * kTile + k] = 1;
  for (DType type : {DType::kBF16, DType::kF16}) {
    const int infinity = type == DType::kF16 ? 0x7C00 : 0x7F80;
    const Weights w(type, kChannels, kTile, [&](int i) { return (i & 0x7FFF) < infinity ? i : 0; });
    MatmulArgs args = w.matmul_args(identity);
    args.y = y.data();
    args.y_stride = kChannels;
    for (int tile = 0; tile < kChannels / kTile; ++tile) {
      for (int row = 0; row < kTile; row += 32) kernels.matmul_float(args, tile, row, 32);
    }
    for (int i = 0; i < 65536; ++i)
      CHECK_NEAR(y[i % kTile * kChannels + i / kTile], w.values[i], 0);
  }
}

}  // namespace
}  // namespace skipstone::test
