#include "ops/encoder/pooling.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace skipstone {

PoolingMode pooling_mode(std::string_view name) {
  if (name == "cls") return PoolingMode::kFirst;
  if (name == "lasttoken") return PoolingMode::kLast;
  if (name == "max") return PoolingMode::kMax;
  if (name == "mean") return PoolingMode::kMean;
  if (name == "weightedmean") return PoolingMode::kWeightedMean;
  if (name == "mean_sqrt_len_tokens") return PoolingMode::kMeanSqrtLength;
  throw std::invalid_argument("there is no such pooling mode");
}

void pool_rows(PoolingMode mode, const float* x, ptrdiff_t stride, int first, int end, int width,
               float* out) {
  using enum PoolingMode;
  if (mode == kFirst || mode == kLast || mode == kMax) {
    std::copy_n(x + (mode == kLast ? end - 1 : first) * stride, width, out);
    for (int r = first + 1; mode == kMax && r < end; ++r) {
      for (int i = 0; i < width; ++i) out[i] = std::max(out[i], x[r * stride + i]);
    }
    return;
  }
  std::fill_n(out, width, 0.0f);
  double weights = 0;
  for (int r = first; r < end; ++r) {
    const float weight = mode == kWeightedMean ? r + 1 : 1;
    for (int i = 0; i < width; ++i) out[i] += weight * x[r * stride + i];
    weights += weight;
  }
  const auto divisor = static_cast<float>(mode == kMeanSqrtLength ? std::sqrt(weights) : weights);
  for (int i = 0; i < width; ++i) out[i] /= divisor;
}

}  // namespace skipstone
