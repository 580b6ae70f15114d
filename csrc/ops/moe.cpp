#include "ops/moe.h"

#include <algorithm>
#include <cmath>

#include "runtime/require.h"

namespace skipstone {
namespace {

// Every choice has rows of its own in staging, so a long pass goes through in parts.
constexpr int kRowsAtOnce = 512;
// The least that is worth waking another thread for.
constexpr int kRowsInTask = 4, kSlotsInTask = 8;

// Calls `body(index, scratch)` for each index below `count`, `each` of them to a task.
template <typename Body>
void for_each_index(Runtime& runtime, int count, int each, size_t floats, const Body& body) {
  runtime.run(ceil_div(count, each), floats, [&](int task, float* scratch) {
    for (int i = task * each; i < least((task + 1) * each, count); ++i) body(i, scratch);
  });
}

}  // namespace

Experts::Experts(const Linear& gate_up, std::vector<const Linear*> downs, int chosen,
                 bool renormalize)
    : gate_up_(gate_up), downs_(std::move(downs)), chosen_(chosen), renormalize_(renormalize) {
  require(chosen > 0 && chosen <= count(), "the experts to choose are too few or too many");
  require(gate_up.tiles() % count() == 0 && !gate_up.accumulates(), "the experts are not stacked");
  for (const Linear* layer : downs_) {
    require(layer && !layer->accumulates() && layer->inputs() <= gate_up.outputs() / count() &&
                layer->inputs() == down(0).inputs() && layer->tiles() == down(0).tiles() &&
                layer->outputs() == down(0).outputs(),
            "the experts differ in shape");
    down_floats_ = std::max(down_floats_, layer->prepared_floats());
  }
}

void Experts::choose(const Kernels& kernels, const float* scores, float* scratch,
                     Choice* out) const {
  const auto score = [&](int id) { return std::isnan(scores[id]) ? -kInfinity : scores[id]; };
  // An insertion sort of the best so far, in which an equal score never passes a lower id.
  for (int id = 0; id < count(); ++id) {
    int at = least(id, chosen_);
    for (; at > 0 && score(id) > score(out[at - 1].expert); --at) {
      if (at < chosen_) out[at] = out[at - 1];
    }
    if (at < chosen_) out[at].expert = id;
  }
  float total = kernels.exponentiate(scores, count(), score(out[0].expert), kLog2E, scratch);
  std::sort(out, out + chosen_, [](Choice a, Choice b) { return a.expert < b.expert; });
  if (renormalize_) {
    total = 0;
    for (int i = 0; i < chosen_; ++i) total += scratch[out[i].expert];
  }
  for (int i = 0; i < chosen_; ++i) out[i].weight = scratch[out[i].expert] / total;
}

std::vector<Experts::Band> Experts::assign_slots(std::span<Choice> choices) const {
  std::vector<int> next(count());
  for (const Choice& choice : choices) ++next[choice.expert];
  std::vector<Band> bands;
  for (int expert = 0, start = 0; expert < count(); ++expert) {
    const int rows = next[expert], cuts = ceil_div(rows, kBandRows);
    for (int i = 0; i < cuts; ++i) {
      const int first = rows * i / cuts;
      bands.push_back({expert, start + first, rows * (i + 1) / cuts - first});
    }
    next[expert] = start;
    start += rows;
  }
  for (Choice& choice : choices) choice.slot = next[choice.expert]++;
  return bands;
}

void Experts::mix(Runtime& runtime, const Buffer& x, const Buffer& scores, int first, int rows,
                  const Buffer& y, const Witness& witness) const {
  const Kernels& kernels = runtime.kernels;
  const int slots = rows * chosen_;
  std::vector<Choice> choices(slots);
  for_each_index(runtime, rows, 4 * kRowsInTask, round_up(count(), kLanes),
                 [&](int r, float* scratch) {
                   choose(kernels, scores.row(first + r), scratch, &choices[r * chosen_]);
                 });
  const std::vector<Band> bands = assign_slots(choices);

  // Four matrices with a row for each slot, and the scales of whichever was prepared last. The odd
  // vectors keep rows out of each other's cache sets.
  const size_t inner = gate_up_.outputs() / count(), input_floats = gate_up_.prepared_floats();
  const size_t gated_floats = inner + kLanes, output_floats = down(0).outputs() + kLanes;
  float* inputs = runtime.staging.reserve<float>(
      gate_up_.outputs() +
      slots * (input_floats + gated_floats + down_floats_ + output_floats + 1));
  // A tile writes at its place in the whole stack, so an expert aims that far before its rows.
  float* gated = inputs + slots * input_floats + gate_up_.outputs();
  float* hidden = gated + slots * gated_floats;
  float* outputs = hidden + slots * down_floats_;
  float* scales = outputs + slots * output_floats;

  for_each_index(runtime, rows, kRowsInTask, gate_up_.scratch_floats(), [&](int r, float* scratch) {
    const Choice* own = &choices[r * chosen_];
    float* prepared = inputs + own->slot * input_floats;
    scales[own->slot] = gate_up_.prepare(kernels, x.row(first + r), scratch, prepared);
    for (int i = 1; i < chosen_; ++i) {
      std::copy_n(prepared, input_floats, inputs + own[i].slot * input_floats);
      scales[own[i].slot] = scales[own->slot];
    }
  });
  const auto for_each_tile = [&](int tiles, const auto& body) {
    runtime.pool.run(static_cast<int>(bands.size()) * tiles,
                     [&](int task, int) { body(bands[task / tiles], task % tiles); });
  };
  const int tiles = gate_up_.tiles() / count();
  for_each_tile(tiles, [&](Band b, int tile) {
    gate_up_.multiply(kernels, inputs, scales, b.expert * tiles + tile, b.first, b.rows,
                      gated - b.expert * inner, gated_floats);
  });

  for (int i = 0; witness && i < slots; ++i) {
    if (i % chosen_ == 0) witness(0, x.row(first + i / chosen_));
    witness(1 + choices[i].expert, gated + choices[i].slot * gated_floats);
  }
  // Each expert has a gain of its own here. Its prepared rows are adjacent, from its band's start.
  for_each_index(runtime, static_cast<int>(bands.size()), slots > kSlotsInTask ? 1 : slots,
                 down(0).scratch_floats(), [&](int index, float* scratch) {
                   const Band b = bands[index];
                   const Linear& layer = down(b.expert);
                   float* prepared = hidden + b.first * down_floats_;
                   for (int slot = b.first; slot < b.first + b.rows; ++slot) {
                     scales[slot] =
                         layer.prepare(kernels, gated + slot * gated_floats, scratch, prepared);
                     prepared += layer.prepared_floats();
                   }
                 });
  for_each_tile(down(0).tiles(), [&](Band b, int tile) {
    down(b.expert).multiply(kernels, hidden + b.first * down_floats_, scales + b.first, tile, 0,
                            b.rows, outputs + b.first * output_floats, output_floats);
  });

  const int width = y.width;
  for_each_index(runtime, rows, kRowsInTask, width, [&](int r, float* sum) {
    std::fill_n(sum, width, 0.0f);
    for (const Choice choice : std::span(choices).subspan(r * chosen_, chosen_)) {
      const float* output = outputs + choice.slot * output_floats;
      for (int i = 0; i < width; ++i) sum[i] += choice.weight * output[i];
    }
    float* out = y.row(first + r);
    for (int i = 0; i < width; ++i) out[i] += sum[i];
  });
}

void Experts::apply(Runtime& runtime, const Buffer& x, const Buffer& scores, int rows,
                    const Buffer& y, const Witness& witness) const {
  const int parts = ceil_div(rows, kRowsAtOnce);
  for (int part = 0, first = 0; part < parts; ++part) {
    const int height = (rows - first) / (parts - part);
    mix(runtime, x, scores, first, height, y, witness);
    first += height;
  }
}

}  // namespace skipstone
