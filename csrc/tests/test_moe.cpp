// The mixture of experts: routing, ties and batch invariance.
#include <algorithm>
#include <deque>
#include <numeric>

#include "ops/moe.h"
#include "tests/random_layer.h"

namespace skipstone::test {
namespace {

constexpr int kExperts = 7, kTopK = 3, kHidden = 70, kInner = 40;

struct RandomMoe {
  RandomLayer gate_up;
  std::deque<RandomLayer> downs;
  std::vector<const Linear*> layers;

  // With `mixed`, every other expert's `down` stays in floats.
  RandomMoe(Runtime& runtime, DType type, bool mixed = false)
      : gate_up(runtime, type, kHidden, kInner, Epilogue::kGatedSilu, true, 2 * kExperts) {
    for (int id = 0; id < kExperts; ++id) {
      const DType own = mixed && id % 2 ? DType::kF32 : type;
      downs.emplace_back(runtime, own, kInner, kHidden, Epilogue::kStore);
      layers.push_back(&downs.back().linear());
    }
  }

  std::vector<double> expected(const float* row, const float* scores, bool renormalize,
                               const MoeOptions& options) const {
    std::vector<int> ids(kExperts);
    std::iota(ids.begin(), ids.end(), 0);
    std::stable_sort(ids.begin(), ids.end(), [&](int a, int b) { return scores[a] > scores[b]; });
    const auto exp = [&](int id) { return std::exp(scores[id] * options.logit_scale); };
    double total = 0;
    for (int i = 0; i < (renormalize ? kTopK : kExperts); ++i) total += exp(ids[i]);
    const std::vector<double> x(row, row + kHidden);
    std::vector<double> y = options.accumulate ? x : std::vector<double>(kHidden);
    for (int id : std::span(ids).first(kTopK)) {
      std::vector<double> gated = gate_up.times(x, 2 * id);
      const std::vector<double> up = gate_up.times(x, 2 * id + 1);
      for (int i = 0; i < kInner; ++i) gated[i] *= up[i] / (1 + std::exp(-gated[i]));
      const std::vector<double> out = downs[id].times(gated);
      const double scale = options.expert_scales.empty() ? 1 : options.expert_scales[id];
      for (int i = 0; i < kHidden; ++i) y[i] += exp(id) / total * scale * out[i];
    }
    return y;
  }
};

// Runs the rows in place, in passes of `chunk`.
Floats run_moe(Runtime& runtime, const Moe& moe, Floats x, const Floats& scores, int chunk) {
  const int rows = x.size() / kHidden;
  const Buffer in = make_buffer(chunk, kHidden), routes = make_buffer(chunk, kExperts);
  for (int first = 0; first < rows; first += chunk) {
    const int height = min_int(chunk, rows - first);
    std::copy_n(&x[first * kHidden], height * kHidden, in.row(0));
    std::copy_n(&scores[first * kExperts], height * kExperts, routes.row(0));
    moe.apply(runtime, in, routes, height, in);
    std::copy_n(in.row(0), height * kHidden, &x[first * kHidden]);
  }
  return x;
}

// Whole numbers, so that most rows have a tie at the k-th expert.
Floats tied_scores(int rows) {
  Floats scores(rows * kExperts);
  for (float& score : scores) score = random_below(4) - 1;
  return scores;
}

KERNEL_TEST(moe_matches_the_equations_and_ties_go_to_the_lower_id) {
  constexpr int kRows = 20;
  Runtime runtime(kernels, 1);
  for (const auto& [type, mixed] :
       {std::pair{DType::kF32, false}, {DType::kQ8, false}, {DType::kQ8, true}}) {
    const RandomMoe m(runtime, type, mixed);
    const MoeOptions plain, scaled{0.3f, {0.5f, 1.2f, 0.7f, 1.0f, 0.1f, 0.9f, 1.1f}, false};
    for (const auto& [renormalize, options] :
         {std::pair{false, plain}, {true, plain}, {true, scaled}}) {
      describe("type %d, mixed %d, renormalize %d", static_cast<int>(type), mixed, renormalize);
      const Moe moe(m.gate_up.linear(), m.layers, kTopK, renormalize, options);
      const Floats x = random_floats(kRows * kHidden), scores = tied_scores(kRows);
      const Floats y = run_moe(runtime, moe, x, scores, kRows);
      same_on_every_isa(y);
      for (int r = 0; r < kRows; ++r) {
        const auto expected =
            m.expected(&x[r * kHidden], &scores[r * kExperts], renormalize, options);
        for (int i = 0; i < kHidden; ++i) {
          CHECK_NEAR(y[r * kHidden + i], expected[i], type == DType::kQ8 ? 0.05 : 1e-5);
        }
      }
    }
  }
}

TEST(moe_gives_a_row_the_same_bits_in_any_batch) {
  constexpr int kRows = 530;  // Several bands for each expert, and more than one chunk.
  Runtime one(kernels, 1), three(kernels, 3);
  const RandomMoe m(one, DType::kQ8);
  const Moe moe(m.gate_up.linear(), m.layers, kTopK, true);
  const Floats x = random_floats(kRows * kHidden), scores = random_floats(kRows * kExperts);
  const Floats alone = run_moe(one, moe, x, scores, 1);
  CHECK(run_moe(three, moe, x, scores, 37) == alone);
  CHECK(run_moe(three, moe, x, scores, kRows) == alone);
}

TEST(nan_router_scores_affect_no_other_row) {
  Runtime runtime(kernels, 1);
  const RandomMoe m(runtime, DType::kQ8);
  const Moe moe(m.gate_up.linear(), m.layers, kTopK, true);
  const Floats x = random_floats(4 * kHidden);
  Floats scores = random_floats(4 * kExperts);
  const Floats before = run_moe(runtime, moe, x, scores, 4);
  std::fill_n(&scores[0], kExperts + 2, NAN);
  std::fill_n(&scores[2 * kExperts], kExperts, kInfinity);
  const Floats after = run_moe(runtime, moe, x, scores, 4);
  CHECK(std::equal(after.end() - kHidden, after.end(), before.end() - kHidden));
}

}  // namespace
}  // namespace skipstone::test
