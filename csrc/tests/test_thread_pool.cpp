// The thread pool. Its tasks write plain memory, so that the thread sanitizer checks the ordering.
#include <algorithm>
#include <chrono>

#include "runtime/thread_pool.h"
#include "tests/harness.h"

namespace skipstone::test {
namespace {

using namespace std::chrono_literals;

// Gives up after far longer than any thread waits for a core.
bool wait_for(const auto& condition) {
  const auto deadline = std::chrono::steady_clock::now() + 60s;
  while (!condition() && std::chrono::steady_clock::now() < deadline) {
    std::this_thread::sleep_for(100us);
  }
  return condition();
}

TEST(pool_runs_each_task_once_and_before_it_returns) {
  for (int threads : {1, 2, 3, 8, 20}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 500; ++round) {
      const int tasks = random_below(round % 10 ? 10 : 300);
      describe("%d threads, %d tasks", threads, tasks);
      std::vector<int> runs(tasks), by_thread(threads);
      // Prefetching must do no harm, even where nothing is mapped.
      if (round % 3 == 0) pool.set_prefetch_hint({nullptr, 4096, tasks});
      pool.parallel_for(tasks, [&](int task, int thread) {
        ++runs.at(task);
        ++by_thread.at(thread);
        if (round % 100 == 0) std::this_thread::yield();
      });
      CHECK(std::count(runs.begin(), runs.end(), 1) == tasks);
      int total = 0;
      for (int count : by_thread) total += count;
      CHECK(total == tasks);
    }
  }
}

TEST(pool_wakes_every_worker_after_any_idle_time) {
  ThreadPool pool(4);
  for (auto idle : {0us, 50us, 100us, 150us, 1000us, 20000us}) {
    std::this_thread::sleep_for(idle);
    std::atomic<int> arrived = 0, met = 0;
    pool.parallel_for(4, [&](int, int) {
      ++arrived;
      met += wait_for([&] { return arrived == 4; });
    });
    CHECK(met == 4);
  }
}

TEST(pool_steals_the_tasks_of_a_stalled_thread) {
  ThreadPool pool(3);
  for (int stalled : {0, 10, 20}) {
    std::atomic<int> done = 0;
    bool overtaken = false;
    pool.parallel_for(30, [&](int task, int) {
      if (task == stalled) overtaken = wait_for([&] { return done == 29; });
      ++done;
    });
    CHECK(overtaken);
  }
}

TEST(pool_stops_at_any_moment) {
  int ran = 0;
  for (int round = 0; round < 60; ++round) {
    ThreadPool pool(3);
    if (round % 2)
      pool.parallel_for(3, [&](int task, int) {
        if (task == 2) ++ran;
      });
    if (round % 3 == 0) std::this_thread::sleep_for(round * 10us);
  }
  CHECK(ran == 30);
}

}  // namespace
}  // namespace skipstone::test
