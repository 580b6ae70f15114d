#include "pool.h"

#include <chrono>

#include "platform.h"

namespace skipstone {
namespace {

// Longer than the gaps inside a pass, and shorter than those between passes, when the server's
// thread wants the core.
constexpr auto kSpin = std::chrono::microseconds(100);

template <typename Ready>
bool spin_until(Ready ready) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (ready()) return true;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

}  // namespace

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
  // Rounding up gives the odd task to the caller, which starts first.
  const auto cut = [&](uint64_t thread) { return (thread * tasks + threads() - 1) / threads(); };
  for (int thread = 0; thread < threads(); ++thread) {
    runs_[thread].bounds.store(cut(thread) << 32 | cut(thread + 1), std::memory_order_release);
  }
  announce();
  work(0);
  const auto finished = [this] { return unfinished_.load(std::memory_order_acquire) == 0; };
  while (!spin_until(finished)) std::this_thread::yield();
}

void Pool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    Run& run = runs_[(thread + i) % threads()];
    for (int task; (task = run.take(i == 0)) >= 0; ++done) call_(body_, task, thread);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  const DefaultFloatMode mode;
  for (uint64_t seen = 0; !stopping_; work(thread)) {
    const auto announced = [&] { return epoch_ != seen; };
    if (!spin_until(announced)) {
      std::unique_lock lock(mutex_);
      ++sleepers_;
      wake_.wait(lock, announced);
      --sleepers_;
    }
    seen = epoch_;
  }
}

}  // namespace skipstone
