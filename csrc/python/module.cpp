// The module skipstone._core. Its types are declared in _core.pyi; none of it is public.
#include "python/bindings.h"
#include "runtime/dispatch.h"
#include "runtime/roofline.h"

using namespace skipstone;
namespace nb = nanobind;

NB_MODULE(_core, m) {
  // An engine that is still open when the interpreter exits is no fault.
  nb::set_leak_warnings(false);
  m.attr("PAGE_TOKENS") = kv::kPageTokens;
  m.attr("MAX_HEAD_DIM") = kv::kMaxHeadDim;
  m.attr("TILE") = kTile;
  m.attr("LANES") = kLanes;

  m.def("supported_isas", [] {
    std::vector<std::string> names;
    for (const Kernels* kernels : supported_kernels()) names.emplace_back(kernels->name);
    return names;
  });

  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<Runtime>(m, "Runtime")
      .def("__init__",
           [](Runtime* self, const std::string& isa, int threads) {
             require(threads > 0, "there must be a thread");
             new (self) Runtime(choose_kernels(isa), threads);
           })
      .def_prop_ro("isa", [](const Runtime& self) { return self.kernels.name; })
      .def_prop_ro("threads", [](const Runtime& self) { return self.pool.threads(); })
      .def_prop_ro("busy_s", [](const Runtime& self) { return self.busy_s.load(); })
      .def_prop_ro("pulse", [](const Runtime& self) { return self.pool.heartbeat(); })
      .def_prop_ro("sampling_s", [](const Runtime& self) { return self.sampling_s.load(); })
      .def("measure_read_rate", &measure_read_rate, unlocked)
      .def(
          "measure_mac_rate",
          [](Runtime& self, const std::string& kind) {
            require(kind == "int8" || kind == "int16" || kind == "float32", "no such operand type");
            return measure_mac_rate(self, kind == "int8" ? 1 : kind == "int16" ? 2 : 4);
          },
          unlocked);

  python::bind_weights(m);
  python::bind_quantize(m);
  python::bind_recurrent(m);
  python::bind_ops(m);
  python::bind_sampler(m);
  python::bind_lookup(m);
  python::bind_faults(m);
}
