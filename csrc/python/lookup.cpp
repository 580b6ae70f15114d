// Bindings for lookup drafting.
#include "lookup/drafter.h"

#include <nanobind/stl/array.h>

#include "python/bindings.h"

namespace skipstone::python {

void bind_lookup(nb::module_& m) {
  nb::class_<LookupHistory>(m, "History")
      .def(nb::init<uint32_t, const Features&, float>(), "capacity"_a, "weights"_a,
           "learning_rate"_a)
      .def_ro("weights", &LookupHistory::weights);

  nb::class_<LookupDrafter>(m, "Lookup")
      .def(nb::init<LookupHistory&, uint64_t, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("extend", &LookupDrafter::extend)
      .def(
          "guess",
          [](LookupDrafter& self, const std::vector<int>& tail, int limit, float min_prob,
             std::optional<Array<const uint32_t>> mask) {
            std::span<const uint32_t> words;
            if (mask) words = {mask->data(), mask->size()};
            return self.propose(tail, limit, min_prob, words);
          },
          "tail"_a, "limit"_a, "floor"_a, array("mask") = nb::none())
      .def("publish", &LookupDrafter::add_to_history);
}

}  // namespace skipstone::python
