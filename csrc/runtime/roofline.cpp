#include "runtime/roofline.h"

#include <algorithm>
#include <chrono>
#include <cstring>

namespace skipstone {
namespace {

template <typename Body>
double seconds(const Body& body) {
  const auto start = std::chrono::steady_clock::now();
  body();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

double measure_read_rate(Runtime& runtime, size_t bytes) {
  const Runtime::Guard guard(runtime);
  constexpr size_t kTaskBytes = 8 * kProbeStreamBytes * 8;
  const int tasks = static_cast<int>(bytes / kTaskBytes) + 1;
  const MappedMemory memory(tasks * kTaskBytes);
  const auto start_of = [&](int task) { return memory.data() + task * kTaskBytes; };
  runtime.pool.parallel_for(tasks,
                            [&](int task, int) { std::memset(start_of(task), 0x3F, kTaskBytes); });
  double best_s = kInfinity;
  for (int streams : {1, 2, 4, 8}) {
    const auto read = [&](int task, int) {
      runtime.kernels.probe_read(start_of(task), kTaskBytes, streams);
    };
    best_s = std::min(best_s, seconds([&] { runtime.pool.parallel_for(tasks, read); }));
  }
  return static_cast<double>(memory.size()) / best_s;
}

double measure_mac_rate(Runtime& runtime, int operand_bytes) {
  const Runtime::Guard guard(runtime);
  const int tasks = 64 * runtime.pool.threads();
  std::atomic<double> macs_per_task{0};
  const auto multiply = [&](int, int) {
    macs_per_task = runtime.kernels.probe_mac(operand_bytes, 2000);
  };
  const double elapsed = seconds([&] { runtime.pool.parallel_for(tasks, multiply); });
  return macs_per_task * tasks / elapsed;
}

}  // namespace skipstone
