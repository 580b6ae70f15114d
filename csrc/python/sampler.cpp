// Bindings for sampling and scoring.
#include "sampler.h"

#include <algorithm>

#include "python/arrays.h"

namespace skipstone::python {
namespace {

// Reads a skipstone.backends.protocol.Draw.
Draw read_draw(const Rows& logits, nb::handle draw) {
  const nb::object rule = draw.attr("rule"), history = draw.attr("history"),
                   mask = draw.attr("mask");
  const auto number = [&](const char* name) {
    return static_cast<float>(nb::cast<double>(rule.attr(name)));
  };
  Draw d{.logits = row_of(logits, nb::cast<int>(draw.attr("row"))),
         .bias = {},
         .repetition_penalty = number("repetition_penalty"),
         .frequency_penalty = number("frequency_penalty"),
         .presence_penalty = number("presence_penalty"),
         .history = {},
         .prompt_length = nb::cast<int>(draw.attr("prompt_len")),
         .mask = nullptr,
         .temperature = number("temperature"),
         .min_p = number("min_p"),
         .top_p = number("top_p"),
         .top_k = static_cast<int>(
             std::clamp<double>(nb::cast<double>(rule.attr("top_k")), 0, INT32_MAX)),
         .seed = nb::cast<uint64_t>(rule.attr("seed")),
         .choice = nb::cast<int>(rule.attr("choice")),
         .position = static_cast<int>(nb::len(history))};
  for (nb::handle entry : rule.attr("logit_bias").attr("items")()) {
    d.bias.push_back(nb::cast<std::pair<int, double>>(entry));
  }
  if (d.repetition_penalty != 1 || d.frequency_penalty != 0 || d.presence_penalty != 0) {
    d.history = nb::cast<std::vector<int>>(history);
  }
  if (!mask.is_none()) {
    const auto words = nb::cast<Array<const uint32_t>>(mask, false);
    require(words.size() * 32 >= logits.shape(1), "a mask is too short");
    d.mask = words.data();  // The caller's draw keeps it alive.
  }
  return d;
}

}  // namespace

void bind_sampler(nb::module_& m) {
  m.def("sample", [](Runtime& runtime, Rows logits, nb::sequence listed) {
    std::vector<Draw> draws;
    for (nb::handle draw : listed) draws.push_back(read_draw(logits, draw));
    const nb::gil_scoped_release unlocked;
    return sample(runtime, static_cast<int>(logits.shape(1)), draws);
  });

  m.def("score",
        [](Runtime& runtime, Rows logits, const std::vector<std::tuple<int, int, int>>& asked) {
          std::vector<Score> scores;
          for (const auto& [row, token, top] : asked)
            scores.push_back({row_of(logits, row), token, top});
          const nb::gil_scoped_release unlocked;
          score(runtime, static_cast<int>(logits.shape(1)), scores);
          std::vector<std::tuple<float, int, decltype(Score::top)>> results;
          for (Score& s : scores) results.emplace_back(s.logprob, s.rank, std::move(s.top));
          return results;
        });
}

}  // namespace skipstone::python
