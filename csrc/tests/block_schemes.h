// The block formats of published models, for the tests and the benchmark.
#pragma once

#include "quantize/block_rows.h"

namespace skipstone::test {

struct NamedScheme {
  const char* name;
  BlockScheme scheme;
};

inline std::vector<NamedScheme> published_schemes() {
  using enum blocks::ScaleType;
  // Any values serve, so these two only have the real tables' ranges.
  const std::vector<int> narrow{0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const std::vector<int> wide{-128, -99, -80, -64, -47, -33, -20, -9,
                              0,    9,   21,  35,  52,  70,  95,  127};
  return {{"Q4_K", {4, 32, 256, 0, {}, kF16, 6, true, 6}},
          {"Q6_K", {6, 16, 256, 32, {}, kF16, 8, false, 0}},
          {"Q4_0", {4, 32, 32, 8, {}, kF16, 0, false, 0}},
          {"Q8_0", {8, 32, 32, 128, {}, kF16, 0, false, 0}},
          {"MXFP4", {4, 32, 32, 0, narrow, kE8M0, 0, false, 0}},
          {"Q4_1", {4, 32, 32, 0, {}, kF16, 0, true, 0}},
          {"Q5_0", {5, 32, 32, 16, {}, kF16, 0, false, 0}},
          {"Q5_K", {5, 32, 256, 0, {}, kF16, 6, true, 6}},
          {"Q3_K", {3, 16, 256, 4, {}, kF16, 8, false, 0}},
          {"Q2_K", {2, 16, 256, 0, {}, kF16, 4, true, 4}},
          {"IQ4_XS", {4, 32, 256, 0, wide, kF16, 8, false, 0}},
          {"NVFP4", {4, 16, 16, 0, narrow, kF32, 0, false, 0}},
          {"AWQ", {4, 128, 128, 0, {}, kF16, 0, true, 4}}};
}

}  // namespace skipstone::test
