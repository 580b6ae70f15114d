// Running an encoder's list of ops over a batch.
#include <algorithm>
#include <numeric>

#include "ops/encoder_passes.h"
#include "ops/encoder_program.h"
#include "runtime/require.h"

namespace skipstone {
namespace {

// With fewer rows each, threads do better to split each matmul's weights than to all read them.
constexpr int kMinRowsPerThread = 32;
// When they do, the ops between the matmuls are split into tasks of this many rows.
constexpr int kSmallTaskRows = 4;
constexpr int kAttentionTasksPerThread = 4;
// Each task of a head quantizes all of its keys, which costs as much as 16 queries do.
constexpr int kMinTaskQueries = 64;

}  // namespace

void EncoderProgram::check_lengths(const EncoderBatch& batch) const {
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

size_t EncoderProgram::output_rows(const EncoderBatch& batch) const {
  return pooled_ ? batch.lengths.size()
                 : std::reduce(batch.lengths.begin(), batch.lengths.end()) / merged_rows_;
}

void EncoderProgram::check_values(const EncoderBatch& batch) const {
  const size_t rows = std::reduce(batch.lengths.begin(), batch.lengths.end());
  for (size_t i = 0; i < integers_.size(); ++i) {
    for (int32_t number : std::span(batch.integers[i], rows * integers_[i].columns)) {
      require(number >= 0 && number < integers_[i].end, "an id or a position is out of range");
    }
  }
}

void EncoderProgram::for_each_task(const Pass& pass, int tasks, const auto& body) {
  if (pass.shared) {
    runtime_.pool.parallel_for(tasks, [&](int task, int thread) { body(task, workers_[thread]); });
  } else {
    for (int task = 0; task < tasks; ++task) body(task, *pass.home);
  }
}

bool EncoderProgram::splits_matmuls(const Pass& pass) const {
  return pass.shared && (observed_ || pass.rows() < kMinRowsPerThread * runtime_.pool.threads());
}

void EncoderProgram::run_in_chunks(const Stage& stage, const Pass& pass) {
  const int rows = pass.rows();
  const int chunks =
      round_up(ceil_div(rows, kChunkRows), pass.shared ? runtime_.pool.threads() : 1);
  for_each_task(pass, chunks, [&](int64_t task, Worker& worker) {
    const int first = rows * task / chunks, end = rows * (task + 1) / chunks;
    const Chunk chunk{pass, first, end - first, &worker, worker.scratch.data<float>()};
    for (const RowOp& op : stage.row_ops) {
      for (int r = 0; op.on_row && r < chunk.rows; ++r) op.on_row(chunk, r);
      if (!op.layer) continue;
      op.layer->apply_solo(runtime_.kernels, row(chunk, op.in, 0), buffers_[op.in].stride,
                           chunk.rows, row(chunk, op.out, 0), buffers_[op.out].stride,
                           chunk.scratch);
    }
  });
}

void EncoderProgram::run_op_by_op(const Stage& stage, const Pass& pass) {
  const int rows = pass.rows();
  for (const RowOp& op : stage.row_ops) {
    if (op.layer) {
      for (int r = 0; op.observer && r < rows; ++r) op.observer->observe(row(pass, op.in, r));
      op.layer->apply(runtime_, row(pass, op.in, 0), buffers_[op.in].stride, rows,
                      row(pass, op.out, 0), buffers_[op.out].stride, op.next);
      continue;
    }
    for_each_task(pass, ceil_div(rows, kSmallTaskRows), [&](int task, Worker& worker) {
      const int first = task * kSmallTaskRows;
      const Chunk chunk{pass, first, min_int(kSmallTaskRows, rows - first), nullptr,
                        worker.scratch.data<float>()};
      for (int r = 0; r < chunk.rows; ++r) op.on_row(chunk, r);
    });
  }
}

void EncoderProgram::narrow(PoolingMode mode, Pass& pass) {
  for (int to = 0; Pass::Sequence& sequence : pass.sequences) {
    const int from =
        sequence.first + (mode == PoolingMode::kFirst ? sequence.pool_from : sequence.length - 1);
    for (int index = 0; from != to && index < std::ssize(buffers_); ++index) {
      if (buffers_[index].kept)
        std::copy_n(row(pass, index, from), buffers_[index].width, row(pass, index, to));
    }
    pass.batch_rows[to] = pass.batch_rows[from];
    sequence = {to++, 1, 0, sequence.out};
  }
}

void EncoderProgram::run_attention(const SelfAttention& layer, int qkv, int out, const Pass& pass) {
  const int heads = layer.heads(), sequences = static_cast<int>(pass.sequences.size());
  const int wanted = pass.shared ? kAttentionTasksPerThread * runtime_.pool.threads() : 1;
  const int parts = min_int(ceil_div(wanted, sequences * heads),
                            ceil_div(pass.rows() / sequences, kMinTaskQueries));
  for_each_task(pass, sequences * heads * parts, [&](int task, Worker& worker) {
    const Pass::Sequence& sequence = pass.sequences[task / parts / heads];
    layer.attend(runtime_.kernels, row(pass, qkv, sequence.first), buffers_[qkv].stride,
                 sequence.length, task / parts % heads, task % parts, parts,
                 row(pass, out, sequence.first), buffers_[out].stride,
                 worker.scratch.data<float>());
  });
}

void EncoderProgram::run_merge(int rows, bool mean, int in, int out, Pass& pass) {
  const int width = buffers_[in].width, stride = buffers_[in].stride;
  for_each_task(pass, pass.rows() / rows, [&](int r, Worker&) {
    const float* x = row(pass, in, r * rows);
    if (mean) return pool_rows(PoolingMode::kMean, x, stride, 0, rows, width, row(pass, out, r));
    for (int i = 0; i < rows; ++i, x += stride)
      std::copy_n(x, width, row(pass, out, r) + i * width);
  });
  for (Pass::Sequence& sequence : pass.sequences) sequence.first /= rows, sequence.length /= rows;
}

void EncoderProgram::run_pool(const std::vector<PoolingMode>& modes, int in, int out, Pass& pass) {
  const int width = buffers_[in].width;
  for_each_task(pass, static_cast<int>(pass.sequences.size()), [&](int s, Worker&) {
    Pass::Sequence& sequence = pass.sequences[s];
    for (size_t i = 0; i < modes.size(); ++i) {
      pool_rows(modes[i], row(pass, in, sequence.first), buffers_[in].stride, sequence.pool_from,
                sequence.length, width, row(pass, out, s) + i * width);
    }
    sequence = {s, 1, 0, sequence.out};
  });
}

void EncoderProgram::run_output(int in, const Pass& pass) {
  for (const Pass::Sequence& sequence : pass.sequences) {
    for (int r = 0; r < sequence.length; ++r) {
      std::copy_n(row(pass, in, sequence.first + r), output_width_,
                  sequence.out + ptrdiff_t{r} * output_width_);
    }
  }
}

void EncoderProgram::run_pass(Pass& pass) {
  for (const Stage& stage : stages_) {
    if (stage.narrow) narrow(*stage.narrow, pass);
    if (splits_matmuls(pass))
      run_op_by_op(stage, pass);
    else
      run_in_chunks(stage, pass);
    stage.finish(pass);
  }
}

// Mapped memory is resident only where it is touched, so room for more rows costs nothing.
void EncoderProgram::reserve(Worker& worker, int rows, int longest) {
  worker.buffers.resize(buffers_.size());
  for (size_t i = 0; i < buffers_.size(); ++i) {
    worker.buffers[i].reserve<float>(static_cast<size_t>(std::max(rows, kChunkRows)) *
                                     buffers_[i].stride);
  }
  worker.scratch.reserve<float>(
      std::max(scratch_floats_, self_attention::scratch_floats(longest, attention_dim_)));
}

void EncoderProgram::run(const EncoderBatch& batch, float* out) {
  if (batch.lengths.empty()) return;
  const Runtime::Guard guard(runtime_);
  std::vector<int> starts(batch.lengths.size());
  std::exclusive_scan(batch.lengths.begin(), batch.lengths.end(), starts.begin(), 0);
  const auto make_pass = [&](const std::vector<int>& sequences) {
    Pass pass{&batch};
    for (int s : sequences) {
      const ptrdiff_t out_row = pooled_ ? s : starts[s] / merged_rows_;
      pass.sequences.push_back({static_cast<int>(pass.batch_rows.size()), batch.lengths[s],
                                batch.pool_from.empty() ? 0 : batch.pool_from[s],
                                out + out_row * output_width_});
      for (int r = 0; r < batch.lengths[s]; ++r) pass.batch_rows.push_back(starts[s] + r);
    }
    return pass;
  };
  const EncoderPasses passes =
      divide_into_passes(batch.lengths, runtime_.pool.threads(), observed_);

  // A task may not throw, so all that it needs is allocated first.
  std::vector<Pass> solo;
  int solo_rows = 0;
  for (const auto& sequences : passes.solo) {
    solo_rows = std::max(solo_rows, solo.emplace_back(make_pass(sequences)).rows());
  }
  const int longest = std::ranges::max(batch.lengths);
  for (Worker& worker : workers_) reserve(worker, solo_rows, longest);

  for (const auto& sequences : passes.shared) {
    Pass pass = make_pass(sequences);
    pass.shared = true, pass.home = &workers_[0];
    reserve(*pass.home, pass.rows(), longest);
    run_pass(pass);
  }
  std::atomic<size_t> next = 0;  // The pool would hand out the tasks in another order.
  runtime_.pool.parallel_for(static_cast<int>(solo.size()), [&](int, int thread) {
    Pass& pass = solo[next++];
    pass.home = &workers_[thread];
    run_pass(pass);
  });
}

}  // namespace skipstone
