#include "ops/sampler.h"

#include <algorithm>
#include <cfloat>
#include <numeric>

#include "runtime/exact_math.h"
#include "runtime/require.h"

namespace skipstone {
namespace {

// Below this, only logits within rounding error of the largest could win.
constexpr float kGreedyTemperature = 1e-6f;
// What a token that cannot occur is given, since JSON has no infinity.
constexpr float kLowestLogprob = -9999.0f;

// Calls `visit(t)` in order wherever `wanted(t)`, testing a run at a time so that it vectorises.
template <typename Wanted, typename Visit>
void scan(int n, Wanted wanted, Visit visit) {
  constexpr int kRun = 64;
  for (int start = 0; start < n; start += kRun) {
    const int end = least(start + kRun, n);
    int any = 0;
    for (int t = start; t < end; ++t) any |= wanted(t);
    for (int t = start; any && t < end; ++t) {
      if (wanted(t)) visit(t);
    }
  }
}

// Whether token a is likelier than token b.
bool before(const float* logits, int a, int b) {
  return (logits[a] > logits[b]) | ((logits[a] == logits[b]) & (a < b));
}

// Writes the `k` likeliest tokens to `ids`, as a heap with the least likely first. Requires k <= n.
void find_likeliest(const float* logits, int n, int k, int* ids) {
  const auto likelier = [logits](int a, int b) { return before(logits, a, b); };
  std::iota(ids, ids + k, 0);
  std::make_heap(ids, ids + k, likelier);
  float bar = logits[ids[0]];
  scan(
      n - k, [&](int t) { return logits[k + t] > bar; },
      [&](int t) {
        std::pop_heap(ids, ids + k, likelier);
        ids[k - 1] = k + t;
        std::push_heap(ids, ids + k, likelier);
        bar = logits[ids[0]];
      });
}

// The sum of the weights of the tokens that are likelier than `token`, or of all for -1.
float mass_before(const float* logits, const float* weights, int n, int token) {
  const float bar = token < 0 ? -kInfinity : logits[token];
  const int tied_below = token < 0 ? n : token;
  float sums[kLanes] = {};
  const auto add = [&](int t, int lane) {
    const float weight = weights[t];
    sums[lane] += (logits[t] > bar) | ((logits[t] == bar) & (t < tied_below)) ? weight : 0.0f;
  };
  int t = 0;
  for (; t + kLanes <= n; t += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) add(t + lane, lane);
  }
  for (; t < n; ++t) add(t, 0);
  return std::accumulate(sums, sums + kLanes, 0.0f);
}

void drop_from(const float* logits, int n, int token, bool inclusive, float* weights) {
  const float bar = logits[token];
  const int kept_below = inclusive ? token : token + 1;
  for (int t = 0; t < n; ++t) {
    const float weight = weights[t];
    weights[t] = (logits[t] > bar) | ((logits[t] == bar) & (t < kept_below)) ? weight : 0.0f;
  }
}

bool allowed(const Draw& d, int token) { return !d.mask || d.mask[token / 32] >> token % 32 & 1; }

// Applies the bias, the penalties and the mask to a copy of the logits, if there are any.
const float* adjust(const Draw& d, int n, float* copy, int* counts) {
  if (d.bias.empty() && d.history.empty() && !d.mask) return d.logits;
  std::copy_n(d.logits, n, copy);
  for (const auto& [token, bias] : d.bias) copy[token] += bias;
  for (int token : d.history) counts[token] = 0;
  for (size_t i = d.prompt_length; i < d.history.size(); ++i) ++counts[d.history[i]];
  for (int token : d.history) {
    const int count = std::exchange(counts[token], -1);  // Each token is penalised once.
    if (count < 0) continue;
    float& logit = copy[token];
    logit = logit > 0 ? logit / d.repetition_penalty : logit * d.repetition_penalty;
    if (count > 0) logit -= d.frequency_penalty * static_cast<float>(count) + d.presence_penalty;
    logit = std::clamp(logit, -FLT_MAX, FLT_MAX);
  }
  for (int start = 0; d.mask && start < n; start += 32) {
    if (d.mask[start / 32] == UINT32_MAX) continue;
    for (int t = start; t < least(start + 32, n); ++t) {
      if (!allowed(d, t)) copy[t] = -kInfinity;
    }
  }
  return copy;
}

// SplitMix64's step.
uint64_t mix(uint64_t z) {
  z += 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

// E = -log(1 - u) is at least u, so only tokens that pass that cheap test need the logarithm.
// The noise is made a run at a time, since a whole row of it would have to come from memory.
int race(const Kernels& kernels, const float* weights, uint64_t key, int n, int favourite) {
  constexpr int kRun = 1024;
  float noise[kRun];
  const auto make_noise = [&](int first, int count) {
    // A token's noise depends on its id only through the sum of that and the key's low half.
    const uint32_t low = static_cast<uint32_t>(key) + first;
    kernels.uniform_noise(key >> 32 << 32 | low, count, noise);
  };
  const auto speed = [](float weight, float u) {
    return static_cast<float>(weight / -exact::log(1.0 - u));
  };
  make_noise(favourite, 1);
  int winner = favourite;
  float best = speed(weights[favourite], noise[0]);
  for (int first = 0; first < n; first += kRun) {
    const int count = least(kRun, n - first);
    const float* run = weights + first;
    make_noise(first, count);
    scan(
        count, [&](int t) { return run[t] > best * noise[t]; },
        [&](int t) {
          const float found = speed(run[t], noise[t]);
          if (found > best) best = found, winner = first + t;
        });
  }
  return winner;
}

// The first allowed token whose logit is `top`, or -1.
int find_favourite(const Draw& d, const float* logits, int n, float top) {
  constexpr int kRun = 1024;
  int favourite = -1;
  for (int first = 0; first < n && favourite < 0; first += kRun) {
    scan(
        least(kRun, n - first), [&](int t) { return logits[first + t] == top; },
        [&](int t) {
          if (favourite < 0 && allowed(d, first + t)) favourite = first + t;
        });
  }
  return favourite;
}

int draw(const Kernels& kernels, const Draw& d, int n, float* scratch) {
  const int padded = round_up(n, kLanes);
  float* weights = scratch + padded;
  int* ids = reinterpret_cast<int*>(scratch + 2 * padded);
  const float* logits = adjust(d, n, scratch, ids);

  const float top = kernels.largest(logits, n);
  const int favourite = find_favourite(d, logits, n, top);
  if (favourite < 0) return -1;
  if (d.temperature < kGreedyTemperature || !std::isfinite(top)) return favourite;

  // A masked token's weight is 2^-80, which the noise is far too coarse to make win.
  const float factor = std::max(kLog2E / d.temperature, FLT_MIN);
  float total = kernels.exponentiate(logits, n, top, factor, weights);
  const bool by_k = d.top_k > 0 && d.top_k < n;
  if (d.min_p > 0) {
    for (int t = 0; t < n; ++t) weights[t] = weights[t] < d.min_p ? 0.0f : weights[t];
  }
  if (by_k) {
    find_likeliest(logits, n, d.top_k, ids);
    drop_from(logits, n, ids[0], false, weights);
  }
  if (d.top_p < 1 && (by_k || d.min_p > 0)) total = mass_before(logits, weights, n, -1);

  const uint64_t key = mix(mix(mix(d.seed) ^ d.choice) ^ d.position);
  // Top-p needs no sort. If the winner is outside the nucleus, so is everything less likely: drop
  // those and rerun the same race. The first winner inside it is the winner of the nucleus alone.
  while (true) {
    const int winner = race(kernels, weights, key, n, favourite);
    if (winner == favourite || d.top_p >= 1) return winner;
    if (mass_before(logits, weights, n, winner) < d.top_p * total) return winner;
    drop_from(logits, n, winner, true, weights);
  }
}

}  // namespace

std::vector<int> sample(Runtime& runtime, int vocabulary, const std::vector<Draw>& draws) {
  const auto check = [&](int token) {
    require(token >= 0 && token < vocabulary, "a token is unknown");
  };
  for (const Draw& d : draws) {
    for (const auto& entry : d.bias) check(entry.first);
    for (int token : d.history) check(token);
    require(d.prompt_length >= 0, "a prompt's length is negative");
  }
  const Runtime::Turn turn(runtime);
  std::vector<int> tokens(draws.size());
  runtime.run(static_cast<int>(draws.size()), 3 * round_up(vocabulary, kLanes),
              [&](int i, float* scratch) {
                tokens[i] = draw(runtime.kernels, draws[i], vocabulary, scratch);
              });
  runtime.sampling_s = runtime.sampling_s + turn.seconds();
  for (int token : tokens) require(token >= 0, "no allowed token has a logit that is a number");
  return tokens;
}

void score(Runtime& runtime, int vocabulary, std::vector<Score>& scores) {
  for (Score& s : scores) {
    require(s.token >= 0 && s.token < vocabulary, "a token is unknown");
    s.top.resize(clamp(s.alternatives, 0, vocabulary));
  }
  const Runtime::Turn turn(runtime);
  const int padded = round_up(vocabulary, kLanes);
  runtime.run(static_cast<int>(scores.size()), 2 * padded, [&](int i, float* scratch) {
    Score& s = scores[i];
    const float* logits = s.logits;
    const float top = runtime.kernels.largest(logits, vocabulary);
    const double log_total =
        exact::log(runtime.kernels.exponentiate(logits, vocabulary, top, kLog2E, scratch));
    const auto logprob = [&](int t) {
      const auto value = static_cast<float>(static_cast<double>(logits[t]) - top - log_total);
      return value > kLowestLogprob ? value : kLowestLogprob;
    };
    s.logprob = logprob(s.token);
    int likelier = 0;
    for (int t = 0, token = s.token; t < vocabulary; ++t) likelier += before(logits, t, token);
    s.rank = likelier + 1;

    const int k = static_cast<int>(s.top.size());
    if (k == 0) return;
    int* ids = reinterpret_cast<int*>(scratch + padded);
    find_likeliest(logits, vocabulary, k, ids);
    std::sort_heap(ids, ids + k, [logits](int a, int b) { return before(logits, a, b); });
    for (int j = 0; j < k; ++j) s.top[j] = {ids[j], logprob(ids[j])};
  });
}

}  // namespace skipstone
