// Bindings for the KV cache and the op list.
#include "ops/program.h"

#include <algorithm>

#include "python/bindings.h"

namespace skipstone::python {
namespace {

// (tokens, start, outputs, pages)
using SpanTuple = std::tuple<std::vector<int>, int, int, std::vector<int>>;
// (slot, from, to, snapshots)
using StateUpdateTuple = std::tuple<int, int, int, std::vector<std::pair<int, int>>>;

std::vector<NewRows> run(Program& program, std::vector<SpanTuple> spans,
                         const std::vector<int>& tap_ids,
                         const std::vector<Array<const float, 2>>& inputs,
                         const std::vector<StateUpdateTuple>& state_updates) {
  Batch batch;
  size_t output_rows = 0;
  for (auto& [tokens, start, outputs, pages] : spans) {
    batch.tokens.insert(batch.tokens.end(), tokens.begin(), tokens.end());
    batch.spans.push_back({start, static_cast<int>(tokens.size()), outputs, std::move(pages)});
    output_rows += outputs;
  }
  for (size_t i = 0; i < std::min(state_updates.size(), spans.size()); ++i) {
    const auto& [slot, from, to, snapshots] = state_updates[i];
    batch.spans[i].state_update = {slot, from, to, snapshots};
  }
  for (const auto& input : inputs) batch.inputs.push_back(input.data());
  program.check(batch);
  for (size_t i = 0; i < inputs.size(); ++i) {
    require(inputs[i].shape(0) == batch.tokens.size() &&
                inputs[i].shape(1) == static_cast<size_t>(program.input_widths()[i]),
            "an input has the wrong shape");
  }
  std::vector<NewRows> results;
  Program::Taps taps;
  for (int id : tap_ids) {
    const size_t width = program.tap_width(id);
    results.push_back(
        new_rows(program.taps_all_rows(id) ? batch.rows() : output_rows, width, width));
    require(taps.insert({id, results.back().data()}).second, "a tap is named twice");
  }
  {
    const nb::gil_scoped_release unlocked;
    program.run(std::move(batch), taps);
  }
  return results;
}

// The scales and the gain are cut to the table's own rows and columns.
void embed_packed(Program& program, Array<const uint8_t, 2> packed, DType type,
                  Array<const float> scales, Array<const float> gain, int out, float scale) {
  const int rows = static_cast<int>(scales.size()), columns = static_cast<int>(gain.size());
  require(is_quantized(type) && rows > 0 && columns > 0, "that is no packed table");
  checked_placement(packed, rows, columns, type, 0, 1);
  program.embed(
      QuantizedEmbedding{type, packed.data(), scales.data(), rows, {gain.data(), columns}}, out,
      scale);
}

}  // namespace

void bind_ops(nb::module_& m) {
  nb::class_<KVCache>(m, "KVCache")
      .def("__init__",
           [](KVCache* self, int pages, int layers, int heads, int head_dim, int code_bytes) {
             require(code_bytes == 1 || code_bytes == 2, "a code has 1 or 2 bytes");
             require(pages > 0 && layers > 0 && heads > 0 && head_dim > 0 &&
                         head_dim <= kv::kMaxHeadDim,
                     "the cache's shape is out of range");
             new (self) KVCache(pages, layers, heads, head_dim, code_bytes);
           })
      .def_static("page_bytes", &KVCache::page_bytes)
      .def("copy_page", [](KVCache& self, int from, int to) {
        require(min_int(from, to) >= 0 && std::max(from, to) < self.pages, "there is no such page");
        self.copy_page(from, to);
      });

  nb::class_<Attention>(m, "Attention")
      .def(nb::init<int, int, float, int, int, int, int>(), nb::arg("layer"),
           nb::arg("query_heads"), nb::arg("scale"), nb::arg("key_column"), nb::arg("value_column"),
           nb::arg("window") = 0, nb::arg("first") = 0);

  nb::class_<Moe>(m, "Experts")
      .def(nb::init<const Linear&, std::vector<const Linear*>, int, bool>(), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 3>());

  nb::class_<Program>(m, "Program")
      .def(nb::init<Runtime&, KVCache&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("add_buffer", &Program::add_buffer)
      .def("add_rope", [](Program& self, std::vector<float> frequencies,
                          float factor) { return self.add_rope({std::move(frequencies), factor}); })
      .def(
          "embed",
          [](Program& self, Array<const uint8_t, 2> table, DType type, int out, float scale) {
            self.embed(matrix_of(table, type), out, scale);
          },
          array("table"), nb::arg("type"), nb::arg("out"), nb::arg("scale") = 1.0f,
          nb::keep_alive<1, 2>())
      .def("embed_packed", &embed_packed, array("packed"), nb::arg("type"), array("scales"),
           array("gain"), nb::arg("out"), nb::arg("scale"), nb::keep_alive<1, 2>(),
           nb::keep_alive<1, 4>(), nb::keep_alive<1, 5>())
      .def("linear", &Program::linear, nb::arg("layer"), nb::arg("source"), nb::arg("out"),
           nb::arg("observer").none(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>())
      .def("mix", &Program::moe, nb::arg("experts"), nb::arg("source"), nb::arg("scores"),
           nb::arg("out"), nb::arg("observers"), nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>())
      .def("feed", &Program::input)
      .def("copy", &Program::copy)
      .def(
          "normalize",
          [](Program& self, Array<const float> gain, float eps, int groups, int column, int in,
             int out, bool adds) {
            self.rms_norm({gain.data(), gain.size()}, eps, groups, column, in, out, adds);
          },
          nb::arg("gain"), nb::arg("eps"), nb::arg("groups"), nb::arg("column"), nb::arg("source"),
          nb::arg("out"), nb::arg("adds") = false)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend)
      .def("gate", &Program::sigmoid_gate)
      .def("recur", &Program::gated_delta, nb::keep_alive<1, 2>())
      .def("tap", &Program::tap)
      .def("keep_outputs", &Program::select_output_rows)
      .def("run", &run, nb::arg("spans"), nb::arg("taps"), nb::arg("inputs") = nb::tuple(),
           nb::arg("recurrences") = nb::tuple());
}

}  // namespace skipstone::python
