#include "runtime/runtime.h"

#include <algorithm>
#include <cstring>

namespace skipstone {

double Runtime::measure_read_rate(size_t bytes) {
  const Runtime::Guard guard(*this);
  constexpr size_t kTaskBytes = 8 * kProbeStreamBytes * 8;
  const int tasks = static_cast<int>(bytes / kTaskBytes) + 1;
  const MappedMemory memory(tasks * kTaskBytes);
  const auto data = [&](int task) { return memory.data() + task * kTaskBytes; };
  pool.parallel_for(tasks, [&](int task, int) { std::memset(data(task), 0x3F, kTaskBytes); });
  double best_s = kInfinity;
  for (int streams : {1, 2, 4, 8}) {
    const double start_s = guard.seconds();
    pool.parallel_for(tasks,
                      [&](int task, int) { kernels.probe_read(data(task), kTaskBytes, streams); });
    best_s = std::min(best_s, guard.seconds() - start_s);
  }
  return static_cast<double>(memory.size()) / best_s;
}

double Runtime::measure_mac_rate(int operand_bytes) {
  const Runtime::Guard guard(*this);
  const int tasks = 64 * pool.threads();
  std::atomic<double> macs_per_task{0};
  pool.parallel_for(tasks,
                    [&](int, int) { macs_per_task = kernels.probe_mac(operand_bytes, 2000); });
  return macs_per_task * tasks / guard.seconds();
}

}  // namespace skipstone
