#include "runtime/dispatch.h"

#include <stdexcept>

#include "runtime/platform.h"

SKIPSTONE_DECLARE_TABLE(portable)
#ifdef __x86_64__
SKIPSTONE_DECLARE_TABLE(avx2)
SKIPSTONE_DECLARE_TABLE(avxvnni)
SKIPSTONE_DECLARE_TABLE(avx512)
SKIPSTONE_DECLARE_TABLE(avx512vnni)
#elif defined(__aarch64__)
SKIPSTONE_DECLARE_TABLE(neon)
#endif

namespace skipstone {
namespace {

struct Candidate {
  const Kernels* kernels;
  std::string missing;  // The features that it needs and the CPU lacks, each after a space.
};

std::vector<Candidate> candidates() {
  std::vector<Candidate> all{{&portable::kKernels, ""}};
#ifdef __x86_64__
  // These checks also test that the operating system saves the wide registers.
#define SKIPSTONE_NEEDS(feature) std::string(__builtin_cpu_supports(feature) ? "" : " " feature)
  // Every CPU with AVX2 and FMA has F16C too, which some compilers cannot ask about.
  std::string missing = SKIPSTONE_NEEDS("avx2") + SKIPSTONE_NEEDS("fma");
  all.push_back({&avx2::kKernels, missing});
  all.push_back({&avxvnni::kKernels, missing + (has_int8_dot() ? "" : " avx_vnni")});
  missing += SKIPSTONE_NEEDS("avx512f") + SKIPSTONE_NEEDS("avx512bw") +
             SKIPSTONE_NEEDS("avx512dq") + SKIPSTONE_NEEDS("avx512vl");
  all.push_back({&avx512::kKernels, missing});
  all.push_back({&avx512vnni::kKernels, missing + SKIPSTONE_NEEDS("avx512vnni")});
#elif defined(__aarch64__)
  all.push_back({&neon::kKernels, has_int8_dot() ? "" : " dotprod"});
#endif
  return all;
}

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
  for (const Candidate& candidate : candidates()) {
    if (candidate.missing.empty()) supported.push_back(candidate.kernels);
  }
  return supported;
}

const Kernels& choose_kernels(const std::string& name) {
  if (name.empty()) return *supported_kernels().back();
  for (const Candidate& candidate : candidates()) {
    if (name != candidate.kernels->name) continue;
    if (candidate.missing.empty()) return *candidate.kernels;
    throw std::invalid_argument("this CPU lacks" + candidate.missing);
  }
  throw std::invalid_argument("this build has no such kernels");
}

}  // namespace skipstone
