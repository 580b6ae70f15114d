// An encoder as a flat list of ops over numbered buffers: a text's, a pooling head or a vision
// tower. Python writes the list once, and each batch runs it in one call. Methods throw
// std::invalid_argument rather than let an op out of bounds, or read what no op has written.
//
// Most ops work on each row by itself. A run of those is a stage, which a thread takes a chunk of
// rows through at once, in its cache. A stage ends with an op on whole sequences, such as
// attention. encoder_program.cpp writes the list, and encoder_run.cpp runs it.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "ops/linear.h"
#include "ops/pooling.h"
#include "ops/self_attention.h"
#include "quantize/hessian.h"
#include "quantize/quantized_rows.h"

namespace skipstone {

// Whole sequences, one after the other.
struct EncoderBatch {
  std::vector<int> lengths;
  // Dense matrices with a row for each of the batch's, in the order that the program added them.
  std::vector<const float*> floats = {};
  std::vector<const int32_t*> integers = {};
  std::vector<int> pool_from = {};  // Pooling leaves out each sequence's rows before this. Or none.
};

class EncoderProgram {
 public:
  // It must outlive the program, as must every table, layer and observer that an op is given.
  explicit EncoderProgram(Runtime& runtime) : runtime_(runtime), workers_(runtime.pool.threads()) {}
  EncoderProgram(const EncoderProgram&) = delete;  // The ops capture `this`.

  int add_buffer(int width);
  // Declares the next of `EncoderBatch::integers`.
  int add_integers(int columns);

  // Fills a buffer from the next of `EncoderBatch::floats`.
  void input(int out);
  // The table's rows that the integers `ids` select. With `accumulate`, it adds them to `out`.
  void lookup(const Matrix& table, int ids, int out, bool accumulate);
  void lookup(const QuantizedRows& table, const float* scales, Dequantizer dequantizer, int ids,
              int out, bool accumulate);
  // For both norms `in` may be `out`. The bias may be empty.
  void layer_norm(std::span<const float> weight, std::span<const float> bias, float eps, int in,
                  int out);
  void rms_norm(std::span<const float> weight, float eps, int in, int out);
  // An `observer`, if not null, is given each input row, in the batch's order.
  void linear(const Linear& layer, int in, int out, Observer* observer);
  void add(int in, int out);
  void copy(int in, int out);
  void activate(Epilogue function, int out);
  // RoPE on `heads` heads from `column` on, which have two dimensions for each frequency. Angle i
  // is frequency i times the row's number in column `axes[i]` of the integers `positions`.
  void rope(std::vector<float> frequencies, std::vector<int> axes, int positions, int heads,
            int out, int column = 0);
  void attend(const SelfAttentionOptions& options, int qkv, int out);
  // Later ops see only the rows that these two make, and only `out` holds any.
  // Makes one row of every `rows`: their mean, or all side by side.
  void merge(int rows, bool mean, int in, int out);
  // Makes one row of each sequence, with the modes' results side by side.
  void pool(std::vector<PoolingMode> modes, int in, int out);
  void output(int in);  // The last op.

  const std::vector<int>& float_widths() const { return float_widths_; }
  int integer_columns(int index) const { return integers_.at(index).columns; }
  int output_width() const { return output_width_; }
  // These two leave the inputs unread, so their shapes can be checked before `check_values`.
  void check_lengths(const EncoderBatch& batch) const;
  size_t output_rows(const EncoderBatch& batch) const;
  void check_values(const EncoderBatch& batch) const;
  // Requires a checked batch. `out` is dense.
  void run(const EncoderBatch& batch, float* out);

 private:
  struct BufferInfo {
    int width, stride;
    int written_in = -1;  // The last stage that filled it, or -1 if it holds nothing.
    // Whether it carries rows into or out of a stage. If not, a thread needs one chunk of it.
    bool kept = false;
  };
  struct IntegersInfo {
    int columns;
    int end = 1 << 22;  // Its numbers are below this, which suits `exact::sincos`.
  };
  struct Angles {
    std::vector<float> frequencies;
    std::vector<int> axes;
    int positions, buffer;
  };
  // A thread's memory. The first also holds the rows of the passes that all threads share.
  struct Worker {
    std::vector<MappedMemory> buffers;
    MappedMemory scratch;
  };

  // Some sequences on their way through the stages.
  struct Pass {
    struct Sequence {
      int first, length, pool_from;
      float* out;
    };
    const EncoderBatch* batch;
    std::vector<Sequence> sequences = {};
    std::vector<int> batch_rows = {};  // Where each row's inputs are.
    bool shared = false;
    Worker* home = nullptr;  // Holds its rows.

    int rows() const { return sequences.back().first + sequences.back().length; }
  };
  // Consecutive rows of a pass, on one thread.
  struct Chunk {
    const Pass& pass;
    int first, rows;
    const Worker* local;  // Holds the buffers that are not kept, or is null if the pass does.
    float* scratch;
  };
  struct RowOp {
    std::function<void(const Chunk&, int row)> on_row;  // Or, if it is empty, a linear layer:
    const Linear* layer = nullptr;
    int in = 0, out = 0;
    Observer* observer = nullptr;
    PrefetchHint next = {};
  };
  struct Stage {
    // If set, the stage starts by dropping all rows but the one that this mode will pool.
    std::optional<PoolingMode> narrow = {};
    std::vector<RowOp> row_ops = {};
    std::function<void(Pass&)> finish = {};
  };

  // These check a buffer, note its use in the current stage, and return its width.
  int reads(int index);
  int writes(int index, int64_t width);
  const BufferInfo& buffer(int index) const;
  void add_row_op(std::function<void(const Chunk&, int row)> on_row, size_t scratch_floats = 0);
  void add_lookup(int rows, int width, size_t scratch_floats, int ids, int out, bool accumulate,
                  std::function<void(int id, float* scratch, float* out)> read_row);
  int angles_buffer(std::vector<float> frequencies, std::vector<int> axes, int positions);
  // Ends a stage with an op from `in` to `out`, which is -1 for the output.
  void end_stage(int in, int out, bool changes_rows, std::function<void(Pass&)> finish);

  float* row(const Pass& pass, int index, int r) const {
    return pass.home->buffers[index].data<float>() +
           static_cast<size_t>(r) * buffers_[index].stride;
  }
  float* row(const Chunk& chunk, int index, int r) const {
    if (!chunk.local || buffers_[index].kept) return row(chunk.pass, index, chunk.first + r);
    return chunk.local->buffers[index].data<float>() +
           static_cast<size_t>(r) * buffers_[index].stride;
  }
  // Calls `body(task, worker)` for each task, on the threads that run the pass.
  void for_each_task(const Pass& pass, int tasks, const auto& body);
  void reserve(Worker& worker, int rows, int longest);
  bool splits_matmuls(const Pass& pass) const;
  void run_pass(Pass& pass);
  void run_in_chunks(const Stage& stage, const Pass& pass);
  void run_op_by_op(const Stage& stage, const Pass& pass);
  void narrow(PoolingMode mode, Pass& pass);
  void run_attention(const SelfAttention& layer, int qkv, int out, const Pass& pass);
  void run_merge(int rows, bool mean, int in, int out, Pass& pass);
  void run_pool(const std::vector<PoolingMode>& modes, int in, int out, Pass& pass);
  void run_output(int in, const Pass& pass);

  Runtime& runtime_;
  std::vector<Worker> workers_;
  std::vector<BufferInfo> buffers_;
  std::vector<IntegersInfo> integers_;
  std::vector<int> float_widths_;
  std::vector<Angles> angles_;
  std::vector<Stage> stages_{Stage{}};                    // The last is the one being written.
  std::optional<std::pair<size_t, size_t>> last_linear_;  // Its stage, and its place there.
  size_t scratch_floats_ = 0;                             // For any row op.
  int attention_dim_ = 0;                                 // The largest.
  int merged_rows_ = 1;  // How many of the batch's rows have become one.
  bool pooled_ = false, observed_ = false;
  int output_width_ = 0;  // 0 until the list is complete.

  // The most rows in a chunk. More would push a layer's widest rows out of the L2 cache, and fewer
  // would read the weights too often.
  static constexpr int kChunkRows = 2 * kBandRows;
};

}  // namespace skipstone
