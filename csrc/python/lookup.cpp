// Bindings for lookup drafting.
#include "lookup/drafter.h"

#include <nanobind/stl/array.h>

#include "python/bindings.h"

namespace skipstone::python {

void bind_lookup(nb::module_& m) {
  nb::class_<History>(m, "History")
      .def(nb::init<uint32_t, const Clues&, float>(), nb::arg("capacity"), nb::arg("weights"),
           nb::arg("learning_rate"))
      .def_ro("weights", &History::weights);

  nb::class_<Lookup>(m, "Lookup")
      .def(nb::init<History&, uint64_t, std::vector<int>>(), nb::keep_alive<1, 2>())
      .def("extend", &Lookup::extend)
      .def(
          "guess",
          [](Lookup& self, const std::vector<int>& tail, int limit, float floor,
             std::optional<Array<const uint32_t>> mask) {
            std::span<const uint32_t> words;
            if (mask) words = {mask->data(), mask->size()};
            auto [tokens, chances] = self.guess(tail, limit, floor, words);
            return std::pair(std::move(tokens), std::move(chances));
          },
          nb::arg("tail"), nb::arg("limit"), nb::arg("floor"), array("mask") = nb::none())
      .def("publish", &Lookup::publish);
}

}  // namespace skipstone::python
