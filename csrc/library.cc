// What Python asks the library before it registers the handlers, and the choice of instruction set.
#include <cstdlib>
#include <string_view>

#include "problems.h"

#define JGS_EXPORT extern "C" __attribute__((visibility("default")))

namespace jgs {

static const Kernels& Choose() {
#ifdef JGS_X86_KERNELS
  const char* setting = std::getenv("JGS_CPU_ISA");
  const std::string_view cap = setting ? setting : "";
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (cap != "portable" && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    const bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
    return avx512 && cap != "avx2" ? avx512_kernels : avx2_kernels;
  }
#endif
  return portable_kernels;
}

const Kernels& ChosenKernels() {
  static const Kernels& chosen = Choose();
  return chosen;
}

}  // namespace jgs

// Raise this and ABI_VERSION in jgs/_backends/library.py whenever a handler's arguments change.
JGS_EXPORT int jgs_abi_version() { return 6; }
JGS_EXPORT const char* jgs_jaxlib_version() { return JGS_JAXLIB_VERSION; }
JGS_EXPORT const char* jgs_instruction_set() { return jgs::ChosenKernels().instruction_set; }
