// Bindings for linear layers.
#include "ops/linear.h"

#include "python/bindings.h"

namespace skipstone::python {
namespace {

const float* optional_data(const std::optional<Floats>& vector, size_t length) {
  return vector ? checked_data(*vector, length) : nullptr;
}

EpilogueConstants checked_constants(Epilogue epilogue, float limit, float alpha) {
  require(limit > 0 || (epilogue != Epilogue::kGatedClamped && epilogue != Epilogue::kSoftcap),
          "that epilogue needs a limit");
  return {limit, alpha};
}

void init_linear(Linear* self, Bytes packed, std::optional<Floats> scales,
                 std::optional<Floats> bias, std::optional<Floats> gain, DType type, int inputs,
                 std::optional<float> norm_eps, Epilogue epilogue, float limit, float alpha) {
  require(inputs > 0 && inputs <= q8::kMaxDepth, "the depth is out of range");
  const size_t depth = round_up(inputs, kTile), channels = packed.shape(0) * kLanes;
  require(channels % kTile == 0 && packed.shape(1) == static_cast<size_t>(strip_bytes(type, depth)),
          "the weights are not whole tiles");
  require(scales.has_value() == is_quantized(type), "quantized types, and only they, need scales");
  new (self) Linear({type, inputs, static_cast<int>(channels), packed.data(),
                     optional_data(scales, channels), optional_data(bias, channels),
                     optional_data(gain, depth), norm_eps.value_or(kNoNorm), epilogue,
                     checked_constants(epilogue, limit, alpha)});
}

void init_block_linear(Linear* self, const BlockStrips& blocks, std::optional<Floats> bias,
                       std::optional<Floats> gain, std::optional<float> norm_eps, Epilogue epilogue,
                       float limit, float alpha) {
  new (self)
      Linear({DType::kF32, blocks.inputs(), blocks.channels(), nullptr, nullptr,
              optional_data(bias, blocks.channels()),
              optional_data(gain, round_up(blocks.inputs(), kTile)), norm_eps.value_or(kNoNorm),
              epilogue, checked_constants(epilogue, limit, alpha), &blocks});
}

NewRows apply_linear(const Linear& self, Runtime& runtime, Array<const float, 2> x, size_t width,
                     const std::vector<const Adapter*>& adapters) {
  require(adapters.empty() || adapters.size() == x.shape(0),
          "the adapters are not one for each row");
  require(x.shape(1) == static_cast<size_t>(self.inputs()), "the rows have the wrong width");
  require(width <= static_cast<size_t>(self.outputs()) && !self.accumulates(),
          "the layer cannot fill such rows");
  NewRows y = new_rows(x.shape(0), width, self.outputs());
  {
    const NativeCall call(runtime);
    SidePath side(adapters, Adapter::kHead);
    self.apply(runtime, x.data(), self.inputs(), static_cast<int>(x.shape(0)), y.data(),
               self.outputs(), {}, &side);
  }
  return y;
}

}  // namespace

void bind_linear(nb::module_& m) {
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::kStore)
      .value("add", Epilogue::kAdd)
      .value("gated_silu", Epilogue::kGatedSilu)
      .value("gated_gelu", Epilogue::kGatedGelu)
      .value("gated_clamped", Epilogue::kGatedClamped)
      .value("gelu", Epilogue::kGelu)
      .value("softcap", Epilogue::kSoftcap)
      .value("exact_gelu", Epilogue::kExactGelu)
      .value("tanh", Epilogue::kTanh)
      .value("relu", Epilogue::kRelu)
      .value("gated_exact_gelu", Epilogue::kGatedExactGelu);
  nb::class_<Linear>(m, "Linear")
      .def("__init__", &init_linear, array("packed"), array("scales").none(), array("bias").none(),
           array("gain").none(), "type"_a, "inputs"_a, "norm_eps"_a.none(), "epilogue"_a,
           "limit"_a = 0.0f, "alpha"_a = 0.0f, nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("__init__", &init_block_linear, "blocks"_a, array("bias").none(), array("gain").none(),
           "norm_eps"_a.none(), "epilogue"_a, "limit"_a = 0.0f, "alpha"_a = 0.0f,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>())
      .def("apply", &apply_linear, "runtime"_a, "x"_a, "width"_a,
           "adapters"_a.none() = nb::tuple());
}

}  // namespace skipstone::python
