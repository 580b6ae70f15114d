// Bindings for calibrating, quantizing and packing weights.
#include "python/bindings.h"
#include "quantize/hessian.h"
#include "quantize/quantized_rows.h"
#include "runtime/dispatch.h"

namespace skipstone::python {
namespace {

float* checked_hessian(const Array<float, 2>& hessian, int width) {
  const size_t depth = round_up(width, kTile);
  require(width > 0 && hessian.shape(0) == depth && hessian.shape(1) == depth,
          "a Hessian has the wrong shape");
  return hessian.data();
}

void py_add_power(Bytes matrix, DType type, Array<double> power) {
  const Matrix x = matrix_of(matrix, type);
  const nb::gil_scoped_release unlocked;
  const DefaultFloatMode mode;
  add_power(x, checked_data(power, x.columns));
}

void py_add_hessian(Runtime& runtime, Bytes matrix, DType type, Array<float, 2> hessian) {
  const Matrix x = matrix_of(matrix, type);
  const NativeCall call(runtime);
  add_hessian(runtime, x, checked_hessian(hessian, x.columns));
}

void init_gptq(Gptq* self, Runtime& runtime, Array<float, 2> hessian, Floats gain, float shrinkage,
               float damping) {
  require(shrinkage >= 0 && damping > 0, "the damping is out of range");
  const int width = static_cast<int>(gain.size());
  std::vector<float> padded(gain.data(), gain.data() + width);
  padded.resize(round_up(width, kTile));
  const NativeCall call(runtime);
  new (self)
      Gptq(runtime, checked_hessian(hessian, width), width, padded.data(), shrinkage, damping);
}

void py_quantize_rows(Runtime& runtime, Bytes matrix, DType type, Floats smoothing,
                      const Gptq* gptq, DType stored, Array<uint8_t, 2> codes,
                      Array<float> scales) {
  const Matrix w = matrix_of(matrix, type);
  const int depth = round_up(w.columns, kTile);
  const QuantizedRows out = quantized_rows_of(Bytes(codes), stored);
  require(out.rows == w.rows && out.depth == depth, "the codes have the wrong shape");
  require(!gptq || gptq->depth() == depth, "the Hessian has the wrong depth");
  const NativeCall call(runtime);
  quantize_rows(runtime, w, checked_data(smoothing, depth), stored, gptq, codes.data(),
                checked_data(scales, w.rows));
}

NewRows dequantize_rows(Bytes bytes, DType type, Floats scales, Floats gain) {
  const QuantizedRows w = quantized_rows_of(bytes, type);
  const int columns = static_cast<int>(gain.size());
  require(columns > 0 && round_up(columns, kTile) == w.depth && scales.size() == bytes.shape(0),
          "a vector has the wrong length");
  NewRows out = new_rows(w.rows, columns, columns);
  {
    const nb::gil_scoped_release unlocked;
    const DefaultFloatMode mode;
    const Kernels& kernels = choose_kernels("");
    const Dequantizer dequantizer(gain.data(), columns);
    std::vector<int8_t> codes(w.depth);
    std::vector<float> scratch(dequantizer.scratch_floats());
    for (int r = 0; r < w.rows; ++r) {
      w.read_codes(r, codes.data());
      dequantizer.dequantize(kernels, codes.data(), scales(r), scratch.data(),
                             out.data() + static_cast<size_t>(r) * columns);
    }
  }
  return out;
}

void py_pack_floats(Runtime& runtime, Bytes matrix, DType type, int first, int step,
                    Array<uint8_t, 2> packed) {
  const Matrix w = matrix_of(matrix, type);
  const auto placement = checked_placement(packed, w.rows, w.columns, type, first, step);
  const NativeCall call(runtime);
  pack_floats(runtime, w, placement, packed.data());
}

void py_pack_q8(Runtime& runtime, Bytes matrix, DType type, Floats smoothing, int first, int step,
                Array<uint8_t, 2> packed, Array<float> scales) {
  const Matrix w = matrix_of(matrix, type);
  const auto placement = checked_placement(packed, w.rows, w.columns, DType::kQ8, first, step);
  const NativeCall call(runtime);
  pack_q8(runtime, w, checked_data(smoothing, round_up(w.columns, kTile)), placement, packed.data(),
          checked_data(scales, packed.shape(0) * kLanes));
}

void py_pack_quantized(Runtime& runtime, Bytes codes, DType type, int first, int step,
                       Array<uint8_t, 2> packed) {
  const QuantizedRows w = quantized_rows_of(codes, type);
  const auto placement = checked_placement(packed, w.rows, w.depth, type, first, step);
  const NativeCall call(runtime);
  pack_quantized(runtime, w, placement, packed.data());
}

void init_observer(Observer* self, int width, bool record_rows) {
  require(width > 0, "an observer needs a width");
  new (self) Observer(width, record_rows);
}

void observe_rows(Observer& self, Rows x) {
  require(x.shape(1) == static_cast<size_t>(self.width), "the rows have the wrong width");
  const DefaultFloatMode mode;
  for (int r = 0; r < static_cast<int>(x.shape(0)); ++r) self.observe(row_of(x, r));
}

nb::ndarray<nb::numpy, double, nb::ndim<1>> power_of(Observer& self) {
  return {self.power.data(), {self.power.size()}};
}

}  // namespace

void bind_quantize(nb::module_& m) {
  nb::enum_<DType>(m, "DType")
      .value("f32", DType::kF32)
      .value("bf16", DType::kBF16)
      .value("f16", DType::kF16)
      .value("q8", DType::kQ8)
      .value("q6", DType::kQ6)
      .value("q4", DType::kQ4);

  nb::class_<Observer>(m, "Observer")
      .def("__init__", &init_observer, "width"_a, "record_rows"_a = false)
      .def_prop_ro("power", &power_of, nb::rv_policy::reference_internal)
      .def("observe", &observe_rows)
      .def("take_rows", [](Observer& self) {
        const std::vector<uint16_t> rows = std::exchange(self.rows, {});
        return nb::bytes(rows.data(), rows.size() * sizeof(uint16_t));
      });
  m.def("add_power", &py_add_power, array("matrix"), "type"_a, array("power"));
  m.def("add_hessian", &py_add_hessian, "runtime"_a, array("matrix"), "type"_a, array("hessian"));

  nb::class_<Gptq>(m, "Gptq").def("__init__", &init_gptq, "runtime"_a, array("hessian"),
                                  array("gain"), "shrinkage"_a, "damping"_a);
  m.def("quantize_rows", &py_quantize_rows, "runtime"_a, array("matrix"), "type"_a,
        array("smoothing"), "gptq"_a.none(), "stored"_a, array("codes"), array("scales"));
  m.def("dequantize_rows", &dequantize_rows, array("codes"), "type"_a, array("scales"),
        array("gain"));

  m.def("pack_floats", &py_pack_floats, "runtime"_a, array("matrix"), "type"_a, "first"_a, "step"_a,
        array("packed"));
  m.def("pack_q8", &py_pack_q8, "runtime"_a, array("matrix"), "type"_a, array("smoothing"),
        "first"_a, "step"_a, array("packed"), array("scales"));
  m.def("pack_quantized", &py_pack_quantized, "runtime"_a, array("codes"), "type"_a, "first"_a,
        "step"_a, array("packed"));
}

}  // namespace skipstone::python
