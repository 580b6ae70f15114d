// Bindings for gated delta layers and their states.
#include "ops/gated_delta.h"

#include "python/bindings.h"

namespace skipstone::python {

void bind_recurrent(nb::module_& m) {
  m.attr("MOST_PENDING") = StateCache::kMostPending;

  nb::class_<StateCache>(m, "StateCache")
      .def(
          "__init__",
          [](StateCache* self, int slots, int layers, int heads, int key_dim, int value_dim,
             int taps) { new (self) StateCache(slots, layers, heads, {key_dim, value_dim, taps}); })
      .def_static("slot_bytes",
                  [](int layers, int heads, int key_dim, int value_dim, int taps) {
                    return StateCache::slot_bytes(layers, heads, {key_dim, value_dim, taps});
                  })
      .def("copy", &StateCache::copy, nb::call_guard<nb::gil_scoped_release>());

  using Vector = Array<const float>;
  nb::class_<DeltaLayer>(m, "DeltaLayer")
      .def(
          "__init__",
          [](DeltaLayer* self, const StateCache& cache, int layer, int key_heads, int z, int b,
             int a, float eps, Vector filters, Vector log_rates, Vector step_biases, Vector gain) {
            const auto all = [](const Vector& v) { return std::span(v.data(), v.size()); };
            new (self) DeltaLayer(cache, layer, key_heads, {z, b, a},
                                  {all(filters), all(log_rates), all(step_biases), all(gain), eps});
          },
          nb::keep_alive<1, 2>());
}

}  // namespace skipstone::python
