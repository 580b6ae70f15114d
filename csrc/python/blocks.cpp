// Bindings for packing block-quantized matrices, and reading them back.
#include "python/bindings.h"
#include "quantize/block_rows.h"

namespace skipstone::python {
namespace {

void init_strips(BlockStrips* self, std::vector<BlockScheme> schemes, Array<const int> choices,
                 int inputs, Array<const uint8_t> packed) {
  new (self) BlockStrips(std::move(schemes), {choices.data(), choices.size()}, inputs,
                         {packed.data(), packed.size()});
}

void pack(const BlockStrips& self, Runtime& runtime, int first, int step, Array<uint8_t> packed,
          Bytes codes, Bytes scales, std::optional<Bytes> multipliers,
          std::optional<Bytes> min_scales, std::optional<Bytes> min_multipliers) {
  require(packed.data() == self.packed().data() && packed.size() == self.packed().size(),
          "the strips are in another array");
  const int rows = static_cast<int>(codes.shape(0));
  const BlockScheme& s = self.scheme_at({first, step}, rows);
  const auto checked = [&](const std::optional<Bytes>& part, bool expected, size_t width) {
    require(part.has_value() == expected, "the arrays are not those of the format");
    require(!part || (part->shape(0) == codes.shape(0) && part->shape(1) == width),
            "an array has the wrong shape");
    return part ? part->data() : nullptr;
  };
  const int scale_bytes = ceil_div(self.inputs(), s.superblock) * size_of(s.scale_type);
  const int groups = ceil_div(self.inputs(), s.group);
  const BlockRows w{
      rows,
      checked(codes, true, self.inputs()),
      checked(scales, true, scale_bytes),
      reinterpret_cast<const int8_t*>(checked(multipliers, s.multiplier_bits, groups)),
      checked(min_scales, s.has_min, scale_bytes),
      checked(min_multipliers, s.min_multiplier_bits, groups)};
  const NativeCall call(runtime);
  self.pack(runtime, w, {first, step}, packed.data());
}

NewRows read_rows(const BlockStrips& self, int first, int step, int rows) {
  const StripPlacement placement{first, step};
  self.scheme_at(placement, rows);
  NewRows out = new_rows(rows, self.inputs(), self.inputs());
  const DefaultFloatMode mode;
  for (int r = 0; r < rows; ++r) {
    self.read_row(placement.of(r / kLanes) * kLanes + r % kLanes,
                  out.data() + static_cast<size_t>(r) * self.inputs());
  }
  return out;
}

}  // namespace

void bind_blocks(nb::module_& m) {
  using blocks::ScaleType;
  nb::enum_<ScaleType>(m, "ScaleType")
      .value("f16", ScaleType::kF16)
      .value("bf16", ScaleType::kBF16)
      .value("f32", ScaleType::kF32)
      .value("e8m0", ScaleType::kE8M0);
  nb::class_<BlockScheme>(m, "BlockScheme")
      .def(nb::init<int, int, int, int, std::vector<int>, ScaleType, int, bool, int>(), "bits"_a,
           "group"_a, "superblock"_a, "zero"_a, "table"_a, "scale_type"_a, "multiplier_bits"_a,
           "has_min"_a, "min_multiplier_bits"_a)
      .def("strip_bytes", [](const BlockScheme& self, int inputs) {
        return block_format(self, inputs).strip_bytes(round_up(inputs, kTile));
      });
  nb::class_<BlockStrips>(m, "BlockStrips")
      .def("__init__", &init_strips, "schemes"_a, array("choices"), "inputs"_a, array("packed"),
           nb::keep_alive<1, 5>())
      .def("pack", &pack, "runtime"_a, "first"_a, "step"_a, array("packed"), array("codes"),
           array("scales"), array("multipliers").none(), array("min_scales").none(),
           array("min_multipliers").none())
      .def("read_rows", &read_rows, "first"_a, "step"_a, "rows"_a);
}

}  // namespace skipstone::python
