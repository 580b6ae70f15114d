// The random numbers of the tests and benchmarks.
#include <random>

#include "runtime/exact_math.h"
#include "tests/harness.h"

namespace skipstone::test {
namespace {

std::mt19937_64 generator;

}  // namespace

void restart_random() { generator.seed(0); }

int random_below(int n) { return static_cast<int>(generator() % n); }

// Box-Muller without libm, so that every system draws the same numbers.
double random_normal() {
  const double u = ((generator() >> 12) + 0.5) * 0x1p-52, v = (generator() >> 12) * 0x1p-52;
  return std::sqrt(-2 * exact::log(u)) * exact::sincos(2 * std::numbers::pi * v).cos;
}

Floats random_floats(size_t n, double spread) {
  Floats values(n);
  for (float& value : values) value = static_cast<float>(random_normal() * spread);
  return values;
}

}  // namespace skipstone::test
