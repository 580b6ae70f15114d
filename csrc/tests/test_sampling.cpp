// The passes over a row of logits, and the sampler's noise.
#include <algorithm>
#include <cfloat>
#include <cmath>

#include "tests/harness.h"

namespace skipstone::test {
namespace {

constexpr int kSizes[] = {1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 301};

KERNEL_TEST(row_max_finds_the_maximum_anywhere_and_ignores_nan) {
  for (int n : kSizes) {
    for (int at = 0; at < n; ++at) {
      describe("%d logits, the largest at %d", n, at);
      for (float rest : {-2e30f, -kInfinity, NAN}) {
        Floats x(n, rest);
        x[at] = -1e30f;
        CHECK_NEAR(kernels.row_max(x.data(), n), -1e30f, 0);
      }
    }
    CHECK(kernels.row_max(Floats(n, NAN).data(), n) == -kInfinity);
    const Floats x = random_floats(n);
    CHECK(kernels.row_max(x.data(), n) == *std::max_element(x.begin(), x.end()));
  }
}

void check_weights(const Kernels& kernels, const Floats& x, float max_logit, float factor) {
  const int n = x.size();
  Floats out(round_up(n, kLanes), NAN);
  const float total = kernels.exp_and_sum(x.data(), n, max_logit, factor, out.data());
  same_on_every_isa(out);
  same_on_every_isa(total);
  double sum = 0;
  for (int i = 0; i < n; ++i) {
    const float power = (x[i] - max_logit) * factor;
    const double expected = std::isnan(power) ? 0 : std::exp2(static_cast<double>(power));
    CHECK_NEAR(out[i], expected, expected * 3e-7 + 0x1p-80);
    sum += out[i];
  }
  for (size_t i = n; i < out.size(); ++i) CHECK(out[i] == 0);
  CHECK_NEAR(total, sum, sum * (n / kLanes + 4) * kRounding);
}

KERNEL_TEST(exp_and_sum_matches_exp2) {
  for (int n : kSizes) {
    for (float factor : {FLT_MIN, 0.01f, kLog2E, 1e6f}) {
      describe("%d logits, factor %g", n, factor);
      Floats x = random_floats(n, 8);
      for (float extreme : {-kInfinity, -FLT_MAX, NAN}) x[random_below(n)] = extreme;
      const float max_logit = x[random_below(n)] = 50;
      check_weights(kernels, x, max_logit, factor);
    }
  }
  describe("every power down to -90");
  Floats powers;
  for (int i = 0; i < 90 * 1024; ++i) powers.push_back(i / -1024.0f);
  check_weights(kernels, powers, 0, 1);
}

KERNEL_TEST(noise_depends_on_the_key_and_id_alone) {
  for (uint64_t key : {uint64_t{0}, uint64_t{1} << 32, UINT64_MAX}) {
    Floats whole(400);
    kernels.uniform_noise(key, whole.size(), whole.data());
    same_on_every_isa(whole);
    for (int n : kSizes) {
      Floats part(n);
      kernels.uniform_noise(key, n, part.data());
      CHECK(std::equal(part.begin(), part.end(), whole.begin()));
    }
  }
}

// Pairs of numbers must fill a grid evenly: neighbouring ids, and one id under neighbouring keys.
KERNEL_TEST(noise_is_uniform_and_independent) {
  constexpr int kIds = 1 << 16, kSide = 16, kCells = kSide * kSide;
  Floats a(kIds + 1), b(kIds);
  kernels.uniform_noise(0, a.size(), a.data());
  for (float u : a) CHECK(u > 0 && u < 1);
  for (uint64_t key : {uint64_t{1}, uint64_t{1} << 20, uint64_t{1} << 32, uint64_t{1} << 63}) {
    describe("key %llx", static_cast<unsigned long long>(key));
    kernels.uniform_noise(key, b.size(), b.data());
    for (const float* other : {a.data() + 1, b.data()}) {
      std::vector<int> counts(kCells);
      for (int i = 0; i < kIds; ++i) {
        ++counts[static_cast<int>(a[i] * kSide) * kSide + static_cast<int>(other[i] * kSide)];
      }
      double chi_squared = 0;
      for (int count : counts) chi_squared += std::pow(count - kIds / kCells, 2) / (kIds / kCells);
      CHECK_NEAR(chi_squared, kCells - 1, 5 * std::sqrt(2 * kCells));
    }
  }
}

}  // namespace
}  // namespace skipstone::test
