#include "runtime/thread_pool.h"

#include <algorithm>
#include <chrono>

#include "isa/common.h"
#include "runtime/platform.h"

namespace skipstone {
namespace {

// Longer than the gaps inside a pass, and shorter than those between passes, when the server's
// thread wants the core.
constexpr auto kSpin = std::chrono::microseconds(100);

// It fits the second-level cache of any core, beside what the ops in between use.
constexpr size_t kMostAhead = 192 << 10;
constexpr int kLineBytes = 64;
// How many other threads' runs a worker looks into. With many threads, all looking into all would
// cost more than a small op does. The caller still looks everywhere, so every task gets done.
constexpr int kNeighbours = 7;

// Where a thread's run starts. Rounding up gives the odd task to the caller, which starts first.
uint64_t cut(uint64_t thread, int threads, int tasks) {
  return (thread * tasks + threads - 1) / threads;
}

}  // namespace

template <typename Ready>
bool Pool::spin_until(int thread, Ahead& ahead, Ready ready) {
  if (const uintptr_t start = runs_[thread].expected.exchange(0, std::memory_order_relaxed)) {
    ahead = {start, start + expected_bytes_.load(std::memory_order_relaxed)};
  }
  while (ahead.next < ahead.end) {
    if (ready()) return true;
    for (int i = 0; i < 8; ++i, ahead.next += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead.next), 0, 2);
    }
  }
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

void Pool::expect(const Reads& reads) {
  const size_t share = ceil_div(reads.tasks, threads()) * reads.task_bytes;
  expected_bytes_.store(std::min(share, kMostAhead), std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const size_t offset = cut(thread, threads(), reads.tasks) * reads.task_bytes;
    runs_[thread].expected.store(reinterpret_cast<uintptr_t>(reads.start) + offset,
                                 std::memory_order_relaxed);
  }
}

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  announce();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::announce() {
  ++epoch_;
  if (sleepers_ == 0) return;
  // A worker that has seen the old epoch holds the lock until it is really waiting.
  mutex_.lock();
  mutex_.unlock();
  wake_.notify_all();
}

int Pool::Run::take(bool from_front) {
  uint64_t seen = bounds.load(std::memory_order_relaxed);
  while (true) {
    const auto front = static_cast<int>(seen >> 32), end = static_cast<int>(seen & 0xFFFFFFFF);
    if (front >= end) return -1;
    const uint64_t rest = from_front ? seen + (uint64_t{1} << 32) : seen - 1;
    if (bounds.compare_exchange_weak(seen, rest, std::memory_order_acquire)) {
      return from_front ? front : end - 1;
    }
  }
}

void Pool::run_erased(int tasks, const void* body, Call call) {
  pulse_.store(pulse() + 1, std::memory_order_relaxed);
  if (tasks <= 1 || threads() == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); ++thread) {
    const uint64_t bounds = cut(thread, threads(), tasks) << 32 | cut(thread + 1, threads(), tasks);
    runs_[thread].bounds.store(bounds, std::memory_order_release);
  }
  announce();
  work(0);
  const auto finished = [this] { return unfinished_.load(std::memory_order_acquire) == 0; };
  for (Ahead ahead; !spin_until(0, ahead, finished);) std::this_thread::yield();
}

void Pool::work(int thread) {
  int done = 0;
  for (int i = 0, runs = thread ? least(threads(), 1 + kNeighbours) : threads(); i < runs; ++i) {
    Run& run = runs_[(thread + i) % threads()];
    for (int task; (task = run.take(i == 0)) >= 0; ++done) call_(body_, task, thread);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const DefaultFloatMode mode;
  Ahead ahead;
  for (uint64_t seen = 0; !stopping_; work(thread)) {
    const auto announced = [&] { return epoch_ != seen; };
    if (!spin_until(thread, ahead, announced)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, announced);
      --sleepers_;
    }
    seen = epoch_;
  }
}

}  // namespace skipstone
