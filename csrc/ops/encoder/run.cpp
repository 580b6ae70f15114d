// Checking a batch, and running an encoder's program over it.
#include <algorithm>
#include <numeric>

#include "ops/encoder/program.h"
#include "ops/encoder/schedule.h"
#include "runtime/require.h"

namespace skipstone::encoder {

void Program::check_lengths(const Batch& batch) const {
  require(output_width_, "the program has no output");
  require(batch.floats.size() == float_widths_.size() && batch.integers.size() == integers_.size(),
          "the inputs are too few or too many");
  require(batch.pool_from.empty() || batch.pool_from.size() == batch.lengths.size(),
          "pool_from is not one for each sequence");
  int64_t rows = 0;
  for (size_t s = 0; s < batch.lengths.size(); ++s) {
    const int length = batch.lengths[s], from = batch.pool_from.empty() ? 0 : batch.pool_from[s];
    require(length > 0 && length <= SelfAttention::kMaxLength, "a length is out of range");
    require(length % merged_rows_ == 0, "a length is no multiple of the rows that are merged");
    require(from >= 0 && from < length / merged_rows_, "a sequence has no row to pool");
    rows += length;
  }
  require(rows <= INT32_MAX, "the batch has too many rows");
}

size_t Program::output_rows(const Batch& batch) const {
  return pooled_ ? batch.lengths.size() : batch.rows() / merged_rows_;
}

void Program::check_values(const Batch& batch) const {
  for (size_t i = 0; i < integers_.size(); ++i) {
    for (int32_t number : std::span(batch.integers[i], batch.rows() * integers_[i].columns)) {
      require(number >= 0 && number < integers_[i].end, "an id or a position is out of range");
    }
  }
}

// A task may not throw, so all memory is found here, before any runs.
Program::Passes Program::prepare(const Batch& batch, float* out, bool in_order,
                                 std::vector<Worker>& workers) const {
  std::vector<int> starts(batch.lengths.size());
  std::exclusive_scan(batch.lengths.begin(), batch.lengths.end(), starts.begin(), 0);
  int longest = 0;
  const auto make_passes = [&](const std::vector<Schedule::Sequences>& groups, int& most_rows) {
    std::vector<Pass> passes;
    for (const Schedule::Sequences& sequences : groups) {
      Pass& pass = passes.emplace_back(runtime_, buffers_, batch);
      for (int s : sequences) {
        const ptrdiff_t out_row = pooled_ ? s : starts[s] / merged_rows_;
        pass.add_sequence(s, starts[s], out + out_row * output_width_);
        longest = std::max(longest, batch.lengths[s]);
      }
      most_rows = std::max(most_rows, pass.rows());
    }
    return passes;
  };
  const Schedule schedule = divide_into_passes(batch.lengths, runtime_.pool.threads(), in_order);
  int shared_rows = 0, own_rows = kChunkRows;
  Passes passes{make_passes(schedule.shared, shared_rows), make_passes(schedule.solo, own_rows)};

  // Mapped memory is resident only where it is touched, so room that goes unused costs nothing.
  workers.resize(runtime_.pool.threads());
  for (Worker& worker : workers) {
    const size_t rows = std::max(own_rows, &worker == &workers[0] ? shared_rows : 0);
    worker.buffers.resize(buffers_.size());
    for (size_t i = 0; i < buffers_.size(); ++i)
      worker.buffers[i].reserve<float>(rows * buffers_[i].stride);
    worker.scratch.reserve<float>(
        std::max(scratch_floats_, self_attention::scratch_floats(longest, attention_dim_)));
  }
  return passes;
}

void Program::run(const Batch& batch, float* out) {
  const Runtime::Guard guard(runtime_);
  Passes passes = prepare(batch, out, observed_, workers_);
  for (Pass& pass : passes.shared) pass.run(stages_, workers_);
  std::atomic<size_t> next = 0;  // The pool would hand out the tasks in another order.
  runtime_.pool.parallel_for(static_cast<int>(passes.solo.size()), [&](int, int thread) {
    passes.solo[next++].run(stages_, {&workers_[thread], 1});
  });
}

SlicedRun::SlicedRun(const Program& program, Batch batch, float* out)
    : program_(program),
      batch_(std::move(batch)),
      passes_(program.prepare(batch_, out, true, workers_).shared) {}

bool SlicedRun::advance(double seconds) {
  const Runtime::Guard guard(program_.runtime_);
  const std::chrono::duration<double> slice(seconds > 0 ? std::min(seconds, 1e6) : 0);
  const auto deadline = Clock::now() + std::chrono::duration_cast<Clock::duration>(slice);
  while (!done() && passes_[finished_].run(program_.stages_, workers_, deadline)) {
    if (++finished_ == passes_.size()) workers_.clear();
    if (Clock::now() >= deadline) break;
  }
  return done();
}

}  // namespace skipstone::encoder
