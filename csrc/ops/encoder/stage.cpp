#include "ops/encoder/stage.h"

#include <algorithm>

namespace skipstone::encoder {
namespace {

// With fewer rows each, threads do better to split each matmul's weights than to all read them.
constexpr int kMinRowsPerThread = 32;
// When they do, the ops between the matmuls are split into tasks of this many rows.
constexpr int kSmallTaskRows = 4;
constexpr int kAttentionTasksPerThread = 4;
// Each task of a head quantizes all of its keys, which costs as much as 16 queries do.
constexpr int kMinTaskQueries = 64;
// Keeps a task short, since a deadline is noticed only between tasks.
constexpr int kMaxTaskQueries = 1024;

}  // namespace

void Pass::add_sequence(int index, int batch_row, float* out) {
  const int length = batch.lengths[index];
  sequences_.push_back({rows(), length, batch.pool_from.empty() ? 0 : batch.pool_from[index], out});
  for (int r = 0; r < length; ++r) batch_rows_.push_back(batch_row + r);
}

template <typename Body>
bool Pass::for_each_task(int tasks, const Body& body) {
  if (deadline_ == kNever && next_task_ == 0) {
    if (threads() == runtime_.pool.threads()) {  // Even if that is one, for its heartbeat.
      runtime_.pool.parallel_for(tasks,
                                 [&](int task, int thread) { body(task, workers_[thread]); });
    } else {
      for (int task = 0; task < tasks; ++task) body(task, workers_[0]);
    }
    return true;
  }
  // The tasks are taken in order, so that one number says which are left.
  std::atomic<int> next = next_task_;
  runtime_.pool.parallel_for(threads(), [&](int, int thread) {
    for (int task; (task = next++) < tasks;) {
      body(task, workers_[thread]);
      if (Clock::now() >= deadline_) return;
    }
  });
  next_task_ = next < tasks ? next.load() : 0;
  return next >= tasks;
}

bool Pass::run(std::span<const Stage> stages, std::span<Worker> workers,
               Clock::time_point deadline) {
  workers_ = workers, deadline_ = deadline;
  for (const size_t first = step_; step_ < 2 * stages.size(); ++step_) {
    if (step_ > first && deadline != kNever && Clock::now() >= deadline) return false;
    const Stage& stage = stages[step_ / 2];
    if (!(step_ % 2 ? stage.finish(*this) : run_rows(stage))) return false;
  }
  return true;
}

// Doing it again changes nothing.
void Pass::narrow(PoolingMode mode) {
  for (int to = 0; Sequence& sequence : sequences_) {
    const int from =
        sequence.first + (mode == PoolingMode::kFirst ? sequence.pool_from : sequence.length - 1);
    for (int buffer = 0; from != to && buffer < std::ssize(buffers_); ++buffer) {
      if (buffers_[buffer].kept)
        std::copy_n(row(buffer, from), buffers_[buffer].width, row(buffer, to));
    }
    batch_rows_[to] = batch_rows_[from];
    sequence = {to++, 1, 0, sequence.out};
  }
}

bool Pass::run_rows(const Stage& stage) {
  if (stage.narrow) narrow(*stage.narrow);
  const int rows = this->rows();
  // Only a pass that has all threads is given observers.
  if ((threads() > 1 && rows < kMinRowsPerThread * threads()) ||
      std::any_of(stage.row_ops.begin(), stage.row_ops.end(), std::mem_fn(&RowOp::observer))) {
    run_op_by_op(stage);
    return true;
  }
  const int chunks = stage.row_ops.empty() ? 0 : round_up(ceil_div(rows, kChunkRows), threads());
  // Threads need equal chunks. One thread does better with the fewest bands, two to a chunk.
  const int bands = threads() > 1 ? 2 * chunks : ceil_div(rows, kBandRows);
  const auto start = [&](int chunk) {
    return static_cast<int>(int64_t{rows} * min_int(2 * chunk, bands) / bands);
  };
  return for_each_task(chunks, [&](int task, Worker& worker) {
    const int first = start(task), end = start(task + 1);
    const Chunk chunk{*this, first, end - first, &worker, worker.scratch.data<float>()};
    for (const RowOp& op : stage.row_ops) {
      for (int r = 0; op.on_row && r < chunk.rows; ++r) op.on_row(chunk, r);
      if (!op.layer) continue;
      op.layer->apply_solo(runtime_.kernels, chunk.row(op.in, 0), buffers_[op.in].stride,
                           chunk.rows, chunk.row(op.out, 0), buffers_[op.out].stride,
                           chunk.scratch);
    }
  });
}

void Pass::run_op_by_op(const Stage& stage) {
  const int rows = this->rows();
  for (const RowOp& op : stage.row_ops) {
    if (op.layer) {
      for (int r = 0; op.observer && r < rows; ++r) op.observer->observe(row(op.in, r));
      op.layer->apply(runtime_, row(op.in, 0), buffers_[op.in].stride, rows, row(op.out, 0),
                      buffers_[op.out].stride, op.next);
      continue;
    }
    runtime_.pool.parallel_for(ceil_div(rows, kSmallTaskRows), [&](int task, int thread) {
      const int first = task * kSmallTaskRows;
      const Chunk chunk{*this, first, min_int(kSmallTaskRows, rows - first), nullptr,
                        workers_[thread].scratch.data<float>()};
      for (int r = 0; r < chunk.rows; ++r) op.on_row(chunk, r);
    });
  }
}

bool Pass::attend(const SelfAttention& layer, int qkv, int out) {
  const int heads = layer.heads(), sequences = static_cast<int>(sequences_.size());
  const int length = rows() / sequences;  // On average.
  const int for_threads =
      threads() > 1 ? ceil_div(kAttentionTasksPerThread * threads(), sequences * heads) : 1;
  const int parts =
      clamp(for_threads, ceil_div(length, kMaxTaskQueries), ceil_div(length, kMinTaskQueries));
  return for_each_task(sequences * heads * parts, [&](int task, Worker& worker) {
    const Sequence& sequence = sequences_[task / parts / heads];
    layer.attend(runtime_.kernels, row(qkv, sequence.first), buffers_[qkv].stride, sequence.length,
                 task / parts % heads, task % parts, parts, row(out, sequence.first),
                 buffers_[out].stride, worker.scratch.data<float>());
  });
}

bool Pass::merge(int rows, bool mean, int in, int out) {
  const int width = buffers_[in].width, stride = buffers_[in].stride;
  const bool done = for_each_task(this->rows() / rows, [&](int r, Worker&) {
    const float* x = row(in, r * rows);
    if (mean) return pool_rows(PoolingMode::kMean, x, stride, 0, rows, width, row(out, r));
    for (int i = 0; i < rows; ++i, x += stride) std::copy_n(x, width, row(out, r) + i * width);
  });
  if (!done) return false;
  for (Sequence& sequence : sequences_) sequence.first /= rows, sequence.length /= rows;
  return true;
}

bool Pass::pool(std::span<const PoolingMode> modes, int in, int out) {
  const int width = buffers_[in].width;
  return for_each_task(static_cast<int>(sequences_.size()), [&](int s, Worker&) {
    Sequence& sequence = sequences_[s];
    for (size_t i = 0; i < modes.size(); ++i) {
      pool_rows(modes[i], row(in, sequence.first), buffers_[in].stride, sequence.pool_from,
                sequence.length, width, row(out, s) + i * width);
    }
    sequence = {s, 1, 0, sequence.out};
  });
}

bool Pass::output(int in) {
  const size_t width = buffers_[in].width;
  for (const Sequence& sequence : sequences_) {
    for (int r = 0; r < sequence.length; ++r)
      std::copy_n(row(in, sequence.first + r), width, sequence.out + r * width);
  }
  return true;
}

}  // namespace skipstone::encoder
