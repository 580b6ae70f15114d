// Bindings for LoRA adapters: their side path, and merging one into a matrix.
#include "ops/lora.h"

#include <algorithm>

#include "python/bindings.h"
#include "runtime/dispatch.h"

namespace skipstone::python {
namespace {

// Strips of one matrix, as [strips, depth, bytes of 16 weights].
using Strips = Array<const uint8_t, 3>;
// (strips, scale)
using Shrink = std::pair<Strips, float>;
// (strips, scale, the first column of the shrunk row, the first strip of the layer, the step)
using Expand = std::tuple<Strips, float, int, int, int>;

LowRankStrip strip_of(const Strips& strips, size_t index, DType type, int column, float scale) {
  require(strips.shape(2) == static_cast<size_t>(kLanes * size_of(type)), "that is no strip");
  return {strips.data() + index * strips.shape(1) * strips.shape(2), column,
          static_cast<int>(strips.shape(1)), scale};
}

void place_b(LoraLayer& layer, const std::vector<Expand>& parts, int channels) {
  require(channels > 0 && channels % kTile == 0, "the channels are not whole tiles");
  layer.b.resize(channels / kLanes);
  for (const auto& [strips, scale, column, first, step] : parts) {
    for (size_t i = 0; i < strips.shape(0); ++i) {
      const ptrdiff_t at = StripPlacement{first, step}.of(static_cast<int>(i));
      require(at >= 0 && at < std::ssize(layer.b), "the strips do not fit");
      layer.b[at] = strip_of(strips, i, layer.type, column, scale);
    }
  }
}

void add_linear(Adapter& self, int id, int part, DType type, int inputs, int channels,
                const std::vector<Shrink>& a, const std::vector<Expand>& b) {
  LoraLayer layer{type, inputs, {}, {}};
  for (const auto& [strips, scale] : a) {
    for (size_t i = 0; i < strips.shape(0); ++i) {
      layer.a.push_back(strip_of(strips, i, type, 0, scale));
    }
  }
  layer.rank = static_cast<int>(layer.a.size()) * kLanes;
  place_b(layer, b, channels);
  self.add(id, std::move(layer), part);
}

void add_embedding(Adapter& self, int id, DType type, int channels, Array<const float, 2> table,
                   const std::vector<Expand>& b) {
  const int tokens = static_cast<int>(table.shape(0)), rank = static_cast<int>(table.shape(1));
  LoraLayer layer{type, tokens, {}, {}, table.data(), rank};
  place_b(layer, b, channels);
  self.add(id, std::move(layer));
}

// w += scale * b a, with `a` as strips of its columns. Unlike BLAS, every machine gives these bits.
void add_product(Array<float, 2> w, Array<const float, 2> b, Strips a, float scale) {
  const int rows = static_cast<int>(w.shape(0)), columns = static_cast<int>(w.shape(1));
  const int rank = static_cast<int>(b.shape(1)), count = ceil_div(columns, kLanes);
  require(b.shape(0) == w.shape(0) && a.shape(0) == static_cast<size_t>(count) &&
              a.shape(1) == b.shape(1),
          "the shapes do not match");
  std::vector<LowRankStrip> strips;
  for (int i = 0; i < count; ++i) strips.push_back(strip_of(a, i, DType::kF32, 0, scale));
  const nb::gil_scoped_release unlocked;
  const DefaultFloatMode mode;
  const Kernels& kernels = choose_kernels("");
  constexpr int kRows = 5;  // A register tile.
  const ptrdiff_t stride = count * kLanes;
  std::vector<float> product(kRows * stride);
  for (ptrdiff_t first = 0; first < rows; first += kRows) {
    const int height = min_int(kRows, static_cast<int>(rows - first));
    kernels.low_rank({DType::kF32, strips.data(), count, b.data() + first * rank, rank, height,
                      product.data(), stride});
    for (int r = 0; r < height; ++r) {
      float* row = w.data() + (first + r) * columns;
      std::transform(row, row + columns, &product[r * stride], row, std::plus{});
    }
  }
}

}  // namespace

void bind_lora(nb::module_& m) {
  nb::class_<Adapter>(m, "Adapter")
      .def(nb::init<>())
      .def_ro_static("HEAD", &Adapter::kHead)
      .def("add_linear", &add_linear, "id"_a, "part"_a, "type"_a, "inputs"_a, "channels"_a,
           array("a"), array("b"), nb::keep_alive<1, 7>(), nb::keep_alive<1, 8>())
      .def("add_embedding", &add_embedding, "id"_a, "type"_a, "channels"_a, array("table"),
           array("b"), nb::keep_alive<1, 5>(), nb::keep_alive<1, 6>());
  m.def("add_product", &add_product, array("w"), "b"_a, "a"_a, "scale"_a);
}

}  // namespace skipstone::python
