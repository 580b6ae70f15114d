// Bindings for packing weights and multiplying by them.
#include "ops/linear.h"
#include "python/bindings.h"

namespace skipstone::python {
namespace {

using OptionalFloats = std::optional<Array<const float>>;

const float* floats_of(const OptionalFloats& array, size_t size) {
  require(!array || array->size() == size, "a vector has the wrong length");
  return array ? array->data() : nullptr;
}

}  // namespace

void bind_weights(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("f32", DType::kF32)
      .value("bf16", DType::kBF16)
      .value("f16", DType::kF16)
      .value("q8", DType::kQ8)
      .value("q6", DType::kQ6)
      .value("q4", DType::kQ4);
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::kStore)
      .value("add", Epilogue::kAdd)
      .value("gated_silu", Epilogue::kGatedSilu)
      .value("gated_gelu", Epilogue::kGatedGelu);

  m.def(
      "pack_floats",
      [](Runtime& runtime, Array<const uint8_t, 2> bytes, DType type, int first, int step,
         Array<uint8_t, 2> packed) {
        const Matrix w = matrix_of(bytes, type);
        const StripPlacement placement =
            checked_placement(packed, w.rows, w.columns, type, first, step);
        const nb::gil_scoped_release unlocked;
        const Runtime::Guard guard(runtime);
        pack_floats(runtime, w, placement, packed.data());
      },
      nb::arg("runtime"), array("matrix"), nb::arg("type"), nb::arg("first"), nb::arg("step"),
      array("packed"));

  m.def(
      "pack_q8",
      [](Runtime& runtime, Array<const uint8_t, 2> bytes, DType type, Array<const float> smoothing,
         int first, int step, Array<uint8_t, 2> packed, Array<float> scales) {
        const Matrix w = matrix_of(bytes, type);
        const StripPlacement placement =
            checked_placement(packed, w.rows, w.columns, DType::kQ8, first, step);
        const size_t depth = round_up(w.columns, kTile), channels = packed.shape(0) * kLanes;
        require(smoothing.size() == depth && scales.size() == channels,
                "a vector has the wrong length");
        const nb::gil_scoped_release unlocked;
        const Runtime::Guard guard(runtime);
        pack_q8(runtime, w, smoothing.data(), placement, packed.data(), scales.data());
      },
      nb::arg("runtime"), array("matrix"), nb::arg("type"), array("factors"), nb::arg("first"),
      nb::arg("step"), array("packed"), array("scales"));

  m.def(
      "add_power",
      [](Array<const uint8_t, 2> bytes, DType type, Array<double> power) {
        const Matrix w = matrix_of(bytes, type);
        require(power.size() == static_cast<size_t>(w.columns), "a vector has the wrong length");
        const nb::gil_scoped_release unlocked;
        const DefaultFloatMode mode;
        add_power(w, power.data());
      },
      array("matrix"), nb::arg("type"), array("power"));

  nb::class_<Linear>(m, "Linear")
      .def(
          "__init__",
          [](Linear* self, Array<const uint8_t, 2> packed, OptionalFloats scales,
             OptionalFloats bias, OptionalFloats gain, DType type, int inputs,
             std::optional<float> norm_eps, Epilogue epilogue) {
            require(inputs > 0 && inputs <= q8::kMaxDepth, "the depth is out of range");
            const size_t depth = round_up(inputs, kTile), channels = packed.shape(0) * kLanes;
            require(channels % kTile == 0 &&
                        packed.shape(1) == static_cast<size_t>(strip_bytes(type, depth)),
                    "the weights are not whole tiles");
            require(scales.has_value() == is_quantized(type),
                    "integer codes, and they alone, have scales");
            new (self) Linear({type, inputs, static_cast<int>(channels), packed.data(),
                               floats_of(scales, channels), floats_of(bias, channels),
                               floats_of(gain, depth), norm_eps.value_or(-1.0f), epilogue});
          },
          array("packed"), array("scales").none(), array("bias").none(), array("gain").none(),
          nb::arg("type"), nb::arg("inputs"), nb::arg("norm_eps").none(), nb::arg("epilogue"),
          nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(),
          nb::keep_alive<1, 5>())
      .def(
          "apply",
          [](const Linear& self, Runtime& runtime, Array<const float, 2> x, size_t width) {
            require(x.shape(1) == static_cast<size_t>(self.inputs()),
                    "the rows have the wrong width");
            require(width <= static_cast<size_t>(self.outputs()) && !self.accumulates(),
                    "the layer cannot fill such rows");
            NewRows y = new_rows(x.shape(0), width, self.outputs());
            {
              const nb::gil_scoped_release unlocked;
              const Runtime::Guard guard(runtime);
              self.apply(runtime, x.data(), self.inputs(), static_cast<int>(x.shape(0)), y.data(),
                         self.outputs());
            }
            return y;
          },
          nb::arg("runtime"), nb::arg("x"), nb::arg("width"));
}

}  // namespace skipstone::python
