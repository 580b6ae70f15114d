// Bindings for lookup drafting.
#include "lookup/drafter.h"

#include <nanobind/stl/array.h>

#include "python/bindings.h"

namespace skipstone::python {

void bind_lookup(nb::module_& m) {
  nb::class_<LookupHistory>(m, "LookupHistory")
      .def(nb::init<uint32_t, const Features&, float>(), "capacity"_a, "weights"_a,
           "learning_rate"_a)
      .def_ro("weights", &LookupHistory::weights);

  nb::class_<LookupDrafter>(m, "LookupDrafter")
      .def(nb::init<LookupHistory&, uint64_t, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("extend", &LookupDrafter::extend)
      .def(
          "propose",
          [](LookupDrafter& self, const std::vector<int>& tail, int limit, float min_prob,
             std::optional<Array<const uint32_t>> mask) {
            std::span<const uint32_t> words;
            if (mask) words = {mask->data(), mask->size()};
            return self.propose(tail, limit, min_prob, words);
          },
          "tail"_a, "limit"_a, "min_prob"_a, array("mask") = nb::none())
      .def("add_to_history", &LookupDrafter::add_to_history);
}

}  // namespace skipstone::python
