// Says what a bus error means here, before the process dies of it.
#include <signal.h>
#include <unistd.h>

#include "python/bindings.h"

namespace skipstone::python {
namespace {

constexpr char kMessage[] =
    "error: Skipstone lost a file that it had mapped: its packed weights were cut short or "
    "overwritten in place, or their disk failed. Start it again, and it will pack them anew.\n";

struct sigaction earlier;

void explain(int number) {
  [[maybe_unused]] const auto written = write(STDERR_FILENO, kMessage, sizeof kMessage - 1);
  sigaction(number, &earlier, nullptr);
  raise(number);  // It is blocked until this returns.
}

}  // namespace

void bind_faults(nb::module_& m) {
  m.def("explain_bus_errors", [] {
    struct sigaction action = {}, replaced;
    action.sa_handler = explain;
    sigaction(SIGBUS, &action, &replaced);
    if (replaced.sa_handler != explain) earlier = replaced;
  });
}

}  // namespace skipstone::python
