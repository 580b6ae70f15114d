// What is done to finished embeddings and scores. NumPy's sums and exp differ between CPUs, so
// these work in double, from left to right, with the same bits everywhere.
#include <algorithm>

#include "python/bindings.h"
#include "runtime/exact_math.h"

namespace skipstone::python {
namespace {

using Dense = Array<const float, 2>;

double dot(const float* a, const float* b, size_t n) {
  double sum = 0;
  for (size_t i = 0; i < n; ++i) sum += double{a[i]} * b[i];
  return sum;
}

template <void Map(const float* x, size_t n, float* out)>
NewRows map_rows(Dense x) {
  const DefaultFloatMode mode;
  const size_t n = x.shape(1);
  NewRows out = new_rows(x.shape(0), n, n);
  for (size_t at = 0; at < x.size(); at += n) Map(x.data() + at, n, out.data() + at);
  return out;
}

void normalize(const float* x, size_t n, float* out) {
  const double norm = std::max(std::sqrt(dot(x, x, n)), 1e-12);
  for (size_t i = 0; i < n; ++i) out[i] = static_cast<float>(x[i] / norm);
}

void sigmoid(const float* x, size_t n, float* out) {
  for (size_t i = 0; i < n; ++i) {
    const double small = exact::exp(-std::abs(x[i]));
    out[i] = static_cast<float>((x[i] < 0 ? small : 1) / (1 + small));
  }
}

auto dot_rows(Dense a, Dense b) {
  require(a.shape(0) == b.shape(0) && a.shape(1) == b.shape(1), "the matrices' shapes differ");
  const DefaultFloatMode mode;
  const size_t rows = a.shape(0), n = a.shape(1);
  float* out = new float[rows];
  const nb::capsule owner(out, [](void* p) noexcept { delete[] static_cast<float*>(p); });
  for (size_t r = 0; r < rows; ++r)
    out[r] = static_cast<float>(dot(a.data() + r * n, b.data() + r * n, n));
  return nb::ndarray<nb::numpy, float, nb::ndim<1>>(out, {rows}, owner);
}

}  // namespace

void bind_vectors(nb::module_& m) {
  m.def("normalize_rows", &map_rows<normalize>);
  m.def("sigmoid_rows", &map_rows<sigmoid>);
  m.def("dot_rows", &dot_rows);
}

}  // namespace skipstone::python
