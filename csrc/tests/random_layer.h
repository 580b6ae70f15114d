// Random linear layers, packed as the loader packs a checkpoint's.
#pragma once

#include <cmath>
#include <optional>

#include "ops/linear.h"
#include "quantize/pack.h"
#include "tests/harness.h"

namespace skipstone::test {

// `parts` matrices of `outputs` rows. Gated ones come in pairs, and each pair has whole tiles.
class RandomLayer {
 public:
  RandomLayer(Runtime& runtime, DType type, int inputs, int outputs, Epilogue epilogue,
              bool normed = false, int parts = 1)
      : inputs_(inputs), outputs_(outputs), normed_(normed) {
    const bool gated = is_gated(epilogue);
    const int depth = round_up(inputs, kTile), together = gated ? 2 : 1;
    const int strips = round_up(together * round_up(outputs, kLanes), kTile) / kLanes;
    const int channels = parts / together * strips * kLanes;
    weights_ = random_floats(parts * outputs * inputs, 1 / std::sqrt(inputs));
    packed_.resize(channels * depth * size_of(type));
    scales_.resize(channels);
    ones_.resize(depth, 1.0f);
    for (int part = 0; part < parts; ++part) {
      const Matrix w{DType::kF32, &weights_[part * outputs * inputs], outputs, inputs};
      const StripPlacement placement{part / together * strips + part % together, together};
      if (type == DType::kQ8)
        pack_q8(runtime, w, ones_.data(), placement, packed_.data(), scales_.data());
      else
        pack_floats(runtime, w, placement, packed_.data());
    }
    linear_.emplace(LinearWeights{type, inputs, channels, packed_.data(), scales_.data(), nullptr,
                                  ones_.data(), normed ? kEps : kNoNorm, epilogue});
  }

  const Linear& linear() const { return *linear_; }

  // One matrix times `x`, after the norm and with no epilogue.
  std::vector<double> times(const std::vector<double>& x, int part = 0) const {
    double squared_norm = 0;
    for (double value : x) squared_norm += value * value;
    const double factor = normed_ ? 1 / std::sqrt(squared_norm / inputs_ + kEps) : 1;
    std::vector<double> y(outputs_);
    const float* w = &weights_[part * outputs_ * inputs_];
    for (double& sum : y) {
      for (double value : x) sum += *w++ * value * factor;
    }
    return y;
  }

 private:
  static constexpr float kEps = 1e-6f;
  int inputs_, outputs_;
  bool normed_;
  Floats weights_, scales_, ones_;
  Array<uint8_t> packed_;
  std::optional<Linear> linear_;
};

}  // namespace skipstone::test
