// Bindings for the layers, their caches and the program that runs them.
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
    batch.add_span(tokens, start, outputs, std::move(pages));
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

// `scales` and `gain` are unpadded, so their lengths give the table's shape.
void embed_packed(Program& program, Bytes packed, DType type, Floats scales, Floats gain, int out,
                  float scale) {
  const int rows = static_cast<int>(scales.size()), columns = static_cast<int>(gain.size());
  require(is_quantized(type) && rows > 0 && columns > 0, "that is not a quantized table");
  checked_placement(packed, rows, columns, type, 0, 1);
  program.embed(
      QuantizedEmbedding{type, packed.data(), scales.data(), rows, {gain.data(), columns}}, out,
      scale);
}

void init_linear(Linear* self, Bytes packed, std::optional<Floats> scales,
                 std::optional<Floats> bias, std::optional<Floats> gain, DType type, int inputs,
                 std::optional<float> norm_eps, Epilogue epilogue) {
  require(inputs > 0 && inputs <= q8::kMaxDepth, "the depth is out of range");
  const size_t depth = round_up(inputs, kTile), channels = packed.shape(0) * kLanes;
  require(channels % kTile == 0 && packed.shape(1) == static_cast<size_t>(strip_bytes(type, depth)),
          "the weights are not whole tiles");
  require(scales.has_value() == is_quantized(type), "quantized types, and only they, need scales");
  const auto data = [](const auto& v, size_t length) {
    return v ? checked_data(*v, length) : nullptr;
  };
  new (self)
      Linear({type, inputs, static_cast<int>(channels), packed.data(), data(scales, channels),
              data(bias, channels), data(gain, depth), norm_eps.value_or(kNoNorm), epilogue});
}

NewRows apply_linear(const Linear& self, Runtime& runtime, Array<const float, 2> x, size_t width) {
  require(x.shape(1) == static_cast<size_t>(self.inputs()), "the rows have the wrong width");
  require(width <= static_cast<size_t>(self.outputs()) && !self.accumulates(),
          "the layer cannot fill such rows");
  NewRows y = new_rows(x.shape(0), width, self.outputs());
  {
    const NativeCall call(runtime);
    self.apply(runtime, x.data(), self.inputs(), static_cast<int>(x.shape(0)), y.data(),
               self.outputs());
  }
  return y;
}

void init_kv_cache(KVCache* self, int pages, int layers, int heads, int head_dim, int code_bytes) {
  require(code_bytes == 1 || code_bytes == 2, "a code has 1 or 2 bytes");
  require(pages > 0 && layers > 0 && heads > 0 && head_dim > 0 && head_dim <= kv::kMaxHeadDim,
          "the cache's shape is out of range");
  new (self) KVCache(pages, layers, heads, head_dim, code_bytes);
}

void init_state_cache(StateCache* self, int slots, int layers, int heads, int key_dim,
                      int value_dim, int conv_width) {
  new (self) StateCache(slots, layers, heads, {key_dim, value_dim, conv_width});
}

size_t slot_bytes(int layers, int heads, int key_dim, int value_dim, int conv_width) {
  return StateCache::slot_bytes(layers, heads, {key_dim, value_dim, conv_width});
}

// Writable rows of a cache's own memory. The binding's policy keeps the cache alive for them.
using ByteView = nb::ndarray<nb::numpy, uint8_t, nb::ndim<2>>;

ByteView byte_view(void* data, size_t rows, size_t row_bytes, size_t stride) {
  return ByteView(data, {rows, row_bytes}, nb::handle(), {static_cast<int64_t>(stride), 1});
}

ByteView view_pages(KVCache& self) {
  const size_t bytes =
      KVCache::page_bytes(self.layers, self.heads, self.head_dim, self.shape.code_bytes);
  return byte_view(self.head_page(0, 0, 0), self.pages, bytes, bytes);
}

// A slot's states, with a row for each layer and head.
ByteView view_states(StateCache& self, int slot) {
  require(slot >= 0 && slot < self.slots, "there is no such slot");
  const size_t bytes = sizeof(float) * self.shape.state_floats();
  return byte_view(self.state(slot, 0, 0), self.layers * self.heads, bytes, bytes);
}

// The committed inputs that start each of its journals. A snapshot has no pending rows after them.
ByteView view_history(StateCache& self, int slot) {
  require(slot >= 0 && slot < self.slots, "there is no such slot");
  const size_t row = sizeof(float) * self.shape.row_floats(), history = self.shape.conv_width - 1;
  return byte_view(self.journal(slot, 0, 0), self.layers * self.heads, history * row,
                   (history + StateCache::kMaxPending) * row);
}

void init_gated_delta(GatedDeltaLayer* self, const StateCache& cache, int layer, int key_heads,
                      int z, int b, int a, float eps, Floats conv_weights, Floats a_log,
                      Floats dt_bias, Floats gain) {
  const auto span = [](const Floats& v) { return std::span(v.data(), v.size()); };
  new (self) GatedDeltaLayer(cache, layer, key_heads, {z, b, a},
                             {span(conv_weights), span(a_log), span(dt_bias), span(gain), eps});
}

}  // namespace

void bind_ops(nb::module_& m) {
  nb::enum_<Epilogue>(m, "Epilogue")
      .value("store", Epilogue::kStore)
      .value("add", Epilogue::kAdd)
      .value("gated_silu", Epilogue::kGatedSilu)
      .value("gated_gelu", Epilogue::kGatedGelu);
  nb::class_<Linear>(m, "Linear")
      .def("__init__", &init_linear, array("packed"), array("scales").none(), array("bias").none(),
           array("gain").none(), "type"_a, "inputs"_a, "norm_eps"_a.none(), "epilogue"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>())
      .def("apply", &apply_linear, "runtime"_a, "x"_a, "width"_a);

  m.attr("MAX_PENDING") = StateCache::kMaxPending;
  nb::class_<StateCache>(m, "StateCache")
      .def("__init__", &init_state_cache)
      .def_static("slot_bytes", &slot_bytes)
      .def("view_states", &view_states, nb::rv_policy::reference_internal)
      .def("view_history", &view_history, nb::rv_policy::reference_internal)
      .def("copy", &StateCache::copy, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<GatedDeltaLayer>(m, "GatedDeltaLayer")
      .def("__init__", &init_gated_delta, nb::keep_alive<1, 2>());

  nb::class_<KVCache>(m, "KVCache")
      .def("__init__", &init_kv_cache)
      .def_static("page_bytes", &KVCache::page_bytes)
      .def("view_pages", &view_pages, nb::rv_policy::reference_internal)
      .def("copy_page", &KVCache::copy_page);

  nb::class_<Attention>(m, "Attention")
      .def(nb::init<int, int, float, int, int, int, int>(), "layer"_a, "query_heads"_a, "scale"_a,
           "key_column"_a, "value_column"_a, "window"_a = 0, "first_position"_a = 0);

  nb::class_<Moe>(m, "Moe").def(nb::init<const Linear&, std::vector<const Linear*>, int, bool>(),
                                nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>());

  nb::class_<Program>(m, "Program")
      .def(nb::init<Runtime&, KVCache&>(), nb::keep_alive<1, 2>(), nb::keep_alive<1, 3>())
      .def("add_buffer", &Program::add_buffer)
      .def("add_rope", [](Program& self, std::vector<float> frequencies,
                          float factor) { return self.add_rope({std::move(frequencies), factor}); })
      .def(
          "embed",
          [](Program& self, Bytes table, DType type, int out, float scale) {
            self.embed(matrix_of(table, type), out, scale);
          },
          array("table"), "type"_a, "out"_a, "scale"_a = 1.0f, nb::keep_alive<1, 2>())
      .def("embed_packed", &embed_packed, array("packed"), "type"_a, array("scales"), array("gain"),
           "out"_a, "scale"_a, nb::keep_alive<1, 2>(), nb::keep_alive<1, 4>(),
           nb::keep_alive<1, 5>())
      .def("linear", &Program::linear, "layer"_a, "source"_a, "out"_a, "observer"_a.none(),
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 5>())
      .def("moe", &Program::moe, "experts"_a, "source"_a, "scores"_a, "out"_a, "observers"_a,
           nb::keep_alive<1, 2>(), nb::keep_alive<1, 6>())
      .def("input", &Program::input)
      .def("copy", &Program::copy)
      .def(
          "rms_norm",
          [](Program& self, Floats gain, float eps, int groups, int column, int in, int out,
             bool accumulate) {
            self.rms_norm({gain.data(), gain.size()}, eps, groups, column, in, out, accumulate);
          },
          "gain"_a, "eps"_a, "groups"_a, "column"_a, "source"_a, "out"_a, "accumulate"_a = false)
      .def("store_kv", &Program::store_kv)
      .def("attend", &Program::attend)
      .def("sigmoid_gate", &Program::sigmoid_gate)
      .def("gated_delta", &Program::gated_delta, nb::keep_alive<1, 2>())
      .def("tap", &Program::tap)
      .def("select_output_rows", &Program::select_output_rows)
      .def("run", &run, "spans"_a, "taps"_a, "inputs"_a = nb::tuple(),
           "state_updates"_a = nb::tuple());
}

}  // namespace skipstone::python
