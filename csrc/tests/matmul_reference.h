// What the tests of both matmuls share: the expected sums, and the epilogues.
#pragma once

#include <cmath>
#include <numbers>

#include "tests/harness.h"

namespace skipstone::test {

// Around the edges of every register tile's height, and of a band.
inline constexpr int kRowCounts[] = {1, 2, 3, 4, 5, 6, 7, 11, 13, kBandRows - 1, kBandRows};

struct Sum {
  double value, error;
};

inline Sum gated_silu(Sum gate, Sum up) {
  const double silu = gate.value / (1 + std::exp(-gate.value));
  // SiLU's slope is under 1.1, and the kernel takes exp(-gate) as 2^80 at most.
  const double silu_error = 1.1 * gate.error + std::fabs(gate.value) * 0x1p-79 +
                            std::fabs(silu) * (12 + 2 * std::fabs(gate.value)) * kRounding;
  return {silu * up.value,
          silu_error * (std::fabs(up.value) + up.error) + std::fabs(silu) * up.error};
}

inline Sum gated_gelu(Sum gate, Sum up) {
  const double x = gate.value, u = std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x);
  const double gelu = x * (1 + std::tanh(u)) / 2;
  // GELU's slope is under 1.13. Rounding u matters in proportion to u and to tanh's slope there.
  const double from_u = std::fabs(x * u) * (1 - std::tanh(u) * std::tanh(u)) * 4 * kRounding;
  const double gelu_error =
      1.13 * gate.error + std::fabs(x) * 0x1p-50 + std::fabs(gelu) * 12 * kRounding + from_u;
  return {gelu * up.value,
          gelu_error * (std::fabs(up.value) + up.error) + std::fabs(gelu) * up.error};
}

// Runs `matmul` on the last tile and the last `rows` of `height` rows, with each epilogue. It must
// give `sum(row, channel)` there, and write nothing anywhere else.
template <typename Multiply, typename Reference>
void check_matmul(Multiply matmul, MatmulArgs args, int tiles, int height, int rows,
                  Reference sum) {
  const int tile = tiles - 1, first_row = height - rows, stride = tiles * kTile + kLanes;
  const Floats biases = random_floats(tiles * kTile), before = random_floats(height * stride);
  for (Epilogue epilogue :
       {Epilogue::kStore, Epilogue::kAdd, Epilogue::kGatedSilu, Epilogue::kGatedGelu}) {
    Floats y = before;
    args.bias = random_below(2) ? biases.data() : nullptr;
    args.epilogue = epilogue;
    args.y = y.data();
    args.y_stride = stride;
    matmul(args, tile, first_row, rows);
    same_on_every_isa(y);

    const auto plus = [](Sum a, double b) {
      return Sum{a.value + b, a.error + std::fabs(a.value + b) * kRounding};
    };
    const auto biased = [&](int row, int channel) {
      return args.bias ? plus(sum(row, channel), biases[channel]) : sum(row, channel);
    };
    const auto gated = epilogue == Epilogue::kGatedGelu ? gated_gelu : gated_silu;
    const int width = is_gated(epilogue) ? kTile / 2 : kTile;
    for (int at = 0; at < height * stride; ++at) {
      const int row = at / stride, column = at % stride, gate = column / 16 * 32 + column % 16;
      Sum expected{before[at], 0};
      if (row >= first_row && column / width == tile) {
        expected = epilogue == Epilogue::kStore ? biased(row, column)
                   : epilogue == Epilogue::kAdd ? plus(biased(row, column), before[at])
                                                : gated(biased(row, gate), biased(row, gate + 16));
      }
      CHECK_NEAR(y[at], expected.value, expected.error);
    }
  }
}

}  // namespace skipstone::test
