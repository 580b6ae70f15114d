// Bindings for gated delta layers and their states.
#include "ops/gated_delta.h"

#include "python/bindings.h"

namespace skipstone::python {

void bind_recurrent(nb::module_& m) {
  m.attr("MOST_PENDING") = StateCache::kMaxPending;

  nb::class_<StateCache>(m, "StateCache")
      .def("__init__",
           [](StateCache* self, int slots, int layers, int heads, int key_dim, int value_dim,
              int conv_width) {
             new (self) StateCache(slots, layers, heads, {key_dim, value_dim, conv_width});
           })
      .def_static("slot_bytes",
                  [](int layers, int heads, int key_dim, int value_dim, int conv_width) {
                    return StateCache::slot_bytes(layers, heads, {key_dim, value_dim, conv_width});
                  })
      .def("copy", &StateCache::copy, nb::call_guard<nb::gil_scoped_release>());

  using Vector = Array<const float>;
  nb::class_<GatedDeltaLayer>(m, "DeltaLayer")
      .def(
          "__init__",
          [](GatedDeltaLayer* self, const StateCache& cache, int layer, int key_heads, int z, int b,
             int a, float eps, Vector conv_weights, Vector a_log, Vector dt_bias, Vector gain) {
            const auto all = [](const Vector& v) { return std::span(v.data(), v.size()); };
            new (self)
                GatedDeltaLayer(cache, layer, key_heads, {z, b, a},
                                {all(conv_weights), all(a_log), all(dt_bias), all(gain), eps});
          },
          nb::keep_alive<1, 2>());
}

}  // namespace skipstone::python
