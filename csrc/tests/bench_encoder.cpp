// Times whole encoders in q8 on one thread, against the ISA's multiply-add limit, and says which
// kernels the time goes to. A first argument names the ISA, and a second the one workload to time.
// It counts CPU time, so other programs disturb it little.
#include <signal.h>
#include <sys/time.h>

#include <cstdio>
#include <ctime>
#include <string>

#include "runtime/dispatch.h"
#include "tests/random_encoder.h"

namespace skipstone::test {
namespace {

constexpr double kSeconds = 2;

struct Workload {
  const char* name;
  EncoderShape shape;
  int sequences, shortest, longest;
};

// The shapes of all-MiniLM-L6-v2, and of a quarter of the layers of SmolVLM's vision tower.
constexpr EncoderShape kText{6, 12, 32, 1536, false}, kVision{3, 12, 64, 3072, true};
constexpr Workload kWorkloads[] = {{"passages", kText, 16, 25, 160},
                                   {"query", kText, 1, 12, 12},
                                   {"tile", kVision, 1, 1024, 1024}};

// A sampling profiler. Each kernel says that it is running, and a timer's signal counts that.
#define SKIPSTONE_ID(result, name, parameters) name,
#define SKIPSTONE_TEXT(result, name, parameters) #name,
enum KernelId { SKIPSTONE_KERNELS(SKIPSTONE_ID) kOutside };
constexpr const char* kNames[] = {SKIPSTONE_KERNELS(SKIPSTONE_TEXT) "outside the kernels"};
std::atomic<int> running = kOutside, samples[kOutside + 1];

template <KernelId Id, typename Result, typename... Arguments>
void announce(Result (*&kernel)(Arguments...)) {
  static Result (*const original)(Arguments...) = kernel;
  kernel = [](Arguments... arguments) {
    struct Scope {
      ~Scope() { running.store(kOutside, std::memory_order_relaxed); }
    } scope;
    running.store(Id, std::memory_order_relaxed);
    return original(arguments...);
  };
}

Kernels start_profiling(Kernels kernels) {
#define SKIPSTONE_ANNOUNCE(result, name, parameters) announce<name>(kernels.name);
  SKIPSTONE_KERNELS(SKIPSTONE_ANNOUNCE)
  signal(SIGPROF, [](int) { ++samples[running]; });
  const itimerval every_millisecond{{0, 1000}, {0, 1000}};
  setitimer(ITIMER_PROF, &every_millisecond, nullptr);
  return kernels;
}

// The thread's clock, since the process's is only as fine as the profiling timer.
double cpu_seconds() {
  timespec now;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return now.tv_sec + now.tv_nsec * 1e-9;
}

double mac_rate(const Kernels& kernels, int operand_bytes) {
  double best = 0;
  for (int trial = 0; trial < 100; ++trial) {
    const double start = cpu_seconds(), macs = kernels.probe_mac(operand_bytes, 2000);
    best = std::max(best, macs / (cpu_seconds() - start));
  }
  return best;
}

void time_workload(Runtime& runtime, const Workload& workload) {
  const EncoderShape shape = workload.shape;
  const double width = shape.width();
  const RandomEncoder model(runtime, shape, DType::kQ8);
  encoder::Program program(runtime);
  const int hidden = model.write(program), pooled = program.add_buffer(shape.width());
  program.pool({PoolingMode::kMean}, hidden, pooled);
  program.output(pooled);

  encoder::Batch batch;
  double pairs = 0;  // Of a query and a key.
  for (int s = 0; s < workload.sequences; ++s) {
    const int length =
        workload.shortest + (workload.longest - workload.shortest) * s / workload.sequences;
    batch.lengths.push_back(length);
    pairs += length * length;
  }
  const Floats x = random_floats(batch.rows() * shape.width());
  batch.floats = {x.data()};
  Floats out(workload.sequences * shape.width());

  const double at_limit = shape.layers * (batch.rows() * width * (4 * width + 2 * shape.inner) /
                                              mac_rate(runtime.kernels, 1) +
                                          2 * pairs * width / mac_rate(runtime.kernels, 2));
  for (auto& count : samples) count = 0;
  double best = kSeconds, total = 0;
  for (const double end = cpu_seconds() + kSeconds; cpu_seconds() < end;) {
    const double start = cpu_seconds();
    program.run(batch, out.data());
    best = std::min(best, cpu_seconds() - start);
  }
  std::printf("  %-9s %7.2f ms %7.0f rows/s %3.0f%% of the multiply-add limit\n", workload.name,
              best * 1e3, batch.rows() / best, 100 * at_limit / best);
  for (const auto& count : samples) total += count;
  for (int id = 0; id <= kOutside; ++id) {
    if (samples[id]) std::printf("    %-22s %4.1f%%\n", kNames[id], 100 * samples[id] / total);
  }
}

}  // namespace
}  // namespace skipstone::test

int main(int argc, char** argv) {
  using namespace skipstone;
  const Kernels kernels = test::start_profiling(choose_kernels(argc > 1 ? argv[1] : ""));
  Runtime runtime(kernels, 1);
  std::puts(kernels.name);
  for (const test::Workload& workload : test::kWorkloads) {
    if (argc < 3 || std::string(argv[2]) == workload.name) time_workload(runtime, workload);
  }
}
