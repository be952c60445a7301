#include "printed.h"

#include <atomic>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace jgs {
namespace {

// It gives null and sets `error` if it fails.
using Builder = const void* (*)(const char* source, size_t size, int target, const char** error);
std::atomic<Builder> builder;

// Runs while XLA compiles or loads a program, so that the wait and any error do not come with its first call.
template <int kTarget>
ffi::Error Instantiate(ffi::Dictionary attributes) {
  FindPrinted(attributes, kTarget);
  return ffi::Error::Success();
}

}  // namespace

const void* FindPrinted(std::string_view key, std::string_view source, int target) {
  static std::mutex mutex;
  static auto& found = *new std::map<std::pair<std::string, int>, const void*>;
  const std::pair<std::string, int> name(key, target);
  {
    const std::lock_guard lock(mutex);
    if (const auto held = found.find(name); held != found.end()) return held->second;
  }
  // Python may wait for another thread that needs the lock.
  const char* error = "jgs: nothing can compile a printed kernel. Import jgs before running this program.";
  const Builder build = builder;
  const void* code = build ? build(source.data(), source.size(), target, &error) : nullptr;
  if (!code) throw std::runtime_error(error);
  const std::lock_guard lock(mutex);
  return found[name] = code;
}

}  // namespace jgs

JGS_EXPORT void jgs_set_builder(jgs::Builder builder) { jgs::builder = builder; }

JGS_BOUND(jgs_instantiate_for_host, jgs::Instantiate<jgs::kForHost>,
          xla::ffi::Ffi::BindInstantiate().Attrs());
JGS_BOUND(jgs_instantiate_for_gpu, jgs::Instantiate<jgs::kForFirstGpu>,
          xla::ffi::Ffi::BindInstantiate().Attrs());
