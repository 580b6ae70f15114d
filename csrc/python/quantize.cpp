// Bindings for calibrating a model, and for rounding its weights to plain rows of codes.
#include "python/bindings.h"
#include "quantize/hessian.h"
#include "quantize/quantized_rows.h"
#include "runtime/dispatch.h"

namespace skipstone::python {
namespace {

QuantizedRows quantized_rows_of(const Array<const uint8_t, 2>& bytes, DType type) {
  require(is_quantized(type) && bytes.shape(1) % row_bytes(type, kTile) == 0,
          "those are no rows of codes");
  return {type, bytes.data(), static_cast<int>(bytes.shape(0)),
          static_cast<int>(bytes.shape(1) / row_bytes(type, kTile) * kTile)};
}

void check_hessian(const Array<float, 2>& hessian, int width) {
  const size_t depth = round_up(width, kTile);
  require(width > 0 && hessian.shape(0) == depth && hessian.shape(1) == depth,
          "a Gram matrix has the wrong shape");
}

void bind_observer(nb::module_& m) {
  nb::class_<Observer>(m, "Observer")
      .def(
          "__init__",
          [](Observer* self, int width, bool record_rows) {
            require(width > 0, "an observer needs a width");
            new (self) Observer(width, record_rows);
          },
          nb::arg("width"), nb::arg("keeps_rows") = false)
      .def_prop_ro(
          "power",
          [](Observer& self) {
            return nb::ndarray<nb::numpy, double, nb::ndim<1>>(self.power.data(),
                                                               {self.power.size()});
          },
          nb::rv_policy::reference_internal)
      .def("see",
           [](Observer& self, Rows x) {
             require(x.shape(1) == static_cast<size_t>(self.width),
                     "the rows have the wrong width");
             const DefaultFloatMode mode;
             for (int r = 0; r < static_cast<int>(x.shape(0)); ++r) self.observe(row_of(x, r));
           })
      .def("take_rows", [](Observer& self) {
        const std::vector<uint16_t> rows = std::exchange(self.rows, {});
        return nb::bytes(rows.data(), rows.size() * sizeof(uint16_t));
      });
}

}  // namespace

void bind_quantize(nb::module_& m) {
  bind_observer(m);

  m.def(
      "add_gram",
      [](Runtime& runtime, Array<const uint8_t, 2> bytes, DType type, Array<float, 2> hessian) {
        const Matrix x = matrix_of(bytes, type);
        check_hessian(hessian, x.columns);
        const nb::gil_scoped_release unlocked;
        const Runtime::Guard guard(runtime);
        add_hessian(runtime, x, hessian.data());
      },
      nb::arg("runtime"), array("matrix"), nb::arg("type"), array("gram"));

  nb::class_<Gptq>(m, "Feedback")
      .def(
          "__init__",
          [](Gptq* self, Runtime& runtime, Array<float, 2> hessian, Array<const float> gain,
             float shrinkage, float damping) {
            const int width = static_cast<int>(gain.size());
            check_hessian(hessian, width);
            require(shrinkage >= 0 && damping > 0, "the damping is out of range");
            std::vector<float> padded(gain.data(), gain.data() + width);
            padded.resize(hessian.shape(0));
            const nb::gil_scoped_release unlocked;
            const Runtime::Guard guard(runtime);
            new (self) Gptq(runtime, hessian.data(), width, padded.data(), shrinkage, damping);
          },
          nb::arg("runtime"), array("gram"), array("gain"), nb::arg("shrinkage"),
          nb::arg("damping"));

  m.def(
      "round_rows",
      [](Runtime& runtime, Array<const uint8_t, 2> bytes, DType type, Array<const float> smoothing,
         const Gptq* gptq, DType stored, Array<uint8_t, 2> codes, Array<float> scales) {
        const Matrix w = matrix_of(bytes, type);
        const int depth = round_up(w.columns, kTile);
        const QuantizedRows out = quantized_rows_of(Array<const uint8_t, 2>(codes), stored);
        require(out.rows == w.rows && out.depth == depth, "the codes have the wrong shape");
        require(!gptq || gptq->depth() == depth, "the feedback has the wrong depth");
        require(smoothing.size() == static_cast<size_t>(depth) && scales.size() == bytes.shape(0),
                "a vector has the wrong length");
        const nb::gil_scoped_release unlocked;
        const Runtime::Guard guard(runtime);
        quantize_rows(runtime, w, smoothing.data(), stored, gptq, codes.data(), scales.data());
      },
      nb::arg("runtime"), array("matrix"), nb::arg("type"), array("factors"),
      nb::arg("feedback").none(), nb::arg("stored"), array("codes"), array("scales"));

  m.def(
      "pack_rounded",
      [](Runtime& runtime, Array<const uint8_t, 2> codes, DType type, int first, int step,
         Array<uint8_t, 2> packed) {
        const QuantizedRows w = quantized_rows_of(codes, type);
        const StripPlacement placement =
            checked_placement(packed, w.rows, w.depth, type, first, step);
        const nb::gil_scoped_release unlocked;
        const Runtime::Guard guard(runtime);
        pack_quantized(runtime, w, placement, packed.data());
      },
      nb::arg("runtime"), array("codes"), nb::arg("type"), nb::arg("first"), nb::arg("step"),
      array("packed"));

  m.def(
      "restore_rows",
      [](Array<const uint8_t, 2> bytes, DType type, Array<const float> scales,
         Array<const float> gain) {
        const QuantizedRows w = quantized_rows_of(bytes, type);
        const int columns = static_cast<int>(gain.size());
        require(
            columns > 0 && round_up(columns, kTile) == w.depth && scales.size() == bytes.shape(0),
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
      },
      array("codes"), nb::arg("type"), array("scales"), array("gain"));
}

}  // namespace skipstone::python
