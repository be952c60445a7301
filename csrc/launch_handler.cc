// Runs printed CUDA on a GPU or on the host's stand-in for one, and printed C++ on XLA's threads.
// jgs/_backends/launch.py calls it.
//
// The driver is found at run time, so building this needs no CUDA toolkit.
#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "handler.h"
#include "printed.h"

namespace jgs {
namespace {

using Numbers = ffi::Span<const int64_t>;

// Every kernel takes one struct of 8-byte fields: a pointer to each operand and result, and then the `sizes`.
// An operand starts `offsets` bytes into its buffer, and an empty one is null.
std::vector<uint64_t> PackArguments(ffi::RemainingArgs operands, ffi::RemainingRets results, Numbers offsets,
                                    Numbers sizes) {
  Require(offsets.size() == operands.size(), "the offsets");
  std::vector<uint64_t> words;
  const auto add = [&](const Buffer& buffer, int64_t offset) {
    words.push_back(Size(buffer) ? reinterpret_cast<uint64_t>(buffer.untyped_data()) + offset : 0);
  };
  for (size_t index = 0; index < operands.size(); ++index) add(*operands.get<Buffer>(index), offsets[index]);
  for (size_t index = 0; index < results.size(); ++index) add(**results.get<Buffer>(index), 0);
  words.insert(words.end(), sizes.begin(), sizes.end());
  return words;
}

void* FindInDriver(const char* name) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("jgs: NVIDIA's driver lacks ") + name + ". Update it.");
  return function;
}

template <class... Arguments>
void CallDriver(void* function, const char* name, Arguments... arguments) {
  const int status = reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
  if (status == 0) return;
  const char* text = "an unknown error";
  reinterpret_cast<int (*)(int, const char**)>(FindInDriver("cuGetErrorString"))(status, &text);
  throw std::runtime_error(std::string("jgs: ") + name +
                           " failed with: " + (text ? text : "an unknown error"));
}

#define JGS_DRIVER(name, ...)                          \
  do {                                                 \
    static void* const function = FindInDriver(#name); \
    CallDriver(function, #name, __VA_ARGS__);          \
  } while (false)

// Makes a stream's context the current one, which XLA does not promise.
class InContext {
 public:
  explicit InContext(void* stream) {
    JGS_DRIVER(cuStreamGetCtx, stream, &context);
    JGS_DRIVER(cuCtxPushCurrent_v2, context);
  }
  ~InContext() {
    static void* const pop = FindInDriver("cuCtxPopCurrent_v2");
    reinterpret_cast<int (*)(void**)>(pop)(&context);
  }

  void* context;
};

struct Kernel {
  void* function;
  unsigned shared_bytes;  // as `JGS_LARGE_SHARED` asks
};

Kernel FindKernel(void* module, const std::string& name) {
  static void* const find_array = FindInDriver("cuModuleGetGlobal_v2");
  constexpr int kMostSharedBytes = 8;  // the attribute of a function
  void* kernel;
  JGS_DRIVER(cuModuleGetFunction, &kernel, module, name.c_str());
  size_t kb;
  uint64_t address;
  if (reinterpret_cast<int (*)(void*, size_t*, void*, const char*)>(find_array)(
          &address, &kb, module, (name + "_shared_kb").c_str())) {
    return {kernel, 0};
  }
  JGS_DRIVER(cuFuncSetAttribute, kernel, kMostSharedBytes, int(kb << 10));
  return {kernel, unsigned(kb << 10)};
}

// The kernels with the space-separated `names`, loaded once for each device. They are never unloaded, since a
// CUDA graph may still hold them.
const std::vector<Kernel>& LoadKernels(const InContext& current, std::string_view key,
                                       std::string_view source, std::string_view names) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<uint64_t, std::string>, std::vector<Kernel>>;
  std::pair<uint64_t, std::string> name(0, key);
  JGS_DRIVER(cuCtxGetId, current.context, &name.first);
  {
    const std::lock_guard lock(mutex);
    if (const auto held = loaded.find(name); held != loaded.end()) return held->second;
  }
  constexpr int kMajor = 75, kMinor = 76;  // the attributes of a device that are its compute capability
  int device, major, minor;
  JGS_DRIVER(cuCtxGetDevice, &device);
  JGS_DRIVER(cuDeviceGetAttribute, &major, kMajor, device);
  JGS_DRIVER(cuDeviceGetAttribute, &minor, kMinor, device);
  void* module;
  JGS_DRIVER(cuModuleLoadData, &module, FindPrinted(key, source, 10 * major + minor));
  std::vector<Kernel> kernels;
  for (size_t begin = 0, end; begin < names.size(); begin = end + 1) {
    end = std::min(names.find(' ', begin), names.size());
    kernels.push_back(FindKernel(module, std::string(names.substr(begin, end - begin))));
  }
  const std::lock_guard lock(mutex);
  return loaded.emplace(name, std::move(kernels)).first->second;
}

// Runs before a program starts. Loading a kernel later could wait for a collective that waits for this
// device.
ffi::Error Initialize(void* stream, ffi::Dictionary attributes) {
  const auto text = [&](const char* name) { return Attribute<std::string_view>(attributes, name); };
  LoadKernels(InContext(stream), text("key"), text("source"), text("names"));
  return ffi::Error::Success();
}

// `grids` has the number of thread blocks and their size for each kernel. One without blocks is skipped.
ffi::Error LaunchOnGpu(void* stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                       std::string_view key, std::string_view source, std::string_view names, Numbers grids,
                       Numbers offsets, Numbers sizes) {
  const InContext current(stream);
  const std::vector<Kernel>& kernels = LoadKernels(current, key, source, names);
  Require(grids.size() == 2 * kernels.size(), "the grids");
  std::vector<uint64_t> words = PackArguments(operands, results, offsets, sizes);
  void* parameters[] = {words.data()};
  for (size_t index = 0; index < kernels.size(); ++index) {
    const unsigned blocks = grids[2 * index], threads = grids[2 * index + 1];
    if (blocks == 0) continue;
    JGS_DRIVER(cuLaunchKernel, kernels[index].function, blocks, 1u, 1u, threads, 1u, 1u,
               kernels[index].shared_bytes, stream, &parameters[0], static_cast<void**>(nullptr));
  }
  return ffi::Error::Success();
}

ffi::Error LaunchOnHost(ffi::RemainingArgs operands, ffi::RemainingRets results, std::string_view key,
                        std::string_view source, std::string_view, Numbers grids, Numbers offsets,
                        Numbers sizes) {
  using Entry = const char* (*)(int launch, int blocks, int threads, const void* arguments);
  const auto entry = reinterpret_cast<Entry>(const_cast<void*>(FindPrinted(key, source, kForHost)));
  const std::vector<uint64_t> words = PackArguments(operands, results, offsets, sizes);
  // An element that no thread writes then shows, as NaN, unless the result is an operand that is updated.
  for (size_t index = 0; index < results.size(); ++index) {
    const Buffer result = **results.get<Buffer>(index);
    const bool is_updated =
        std::count(words.begin(), words.begin() + operands.size(), words[operands.size() + index]);
    if (Size(result) && !is_updated) std::memset(result.untyped_data(), 0xff, result.size_bytes());
  }
  for (size_t index = 0; 2 * index + 1 < grids.size(); ++index) {
    if (const char* error = entry(index, grids[2 * index], grids[2 * index + 1], words.data())) {
      throw std::runtime_error(std::string("jgs: in the stand-in for a GPU, ") + error);
    }
  }
  return ffi::Error::Success();
}

// `grids` has the number of tasks and the bytes that each touches.
ffi::Future LaunchOnCpu(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                        std::string_view key, std::string_view source, std::string_view, Numbers grids,
                        Numbers offsets, Numbers sizes) {
  using Entry = void (*)(const void* arguments, int64_t task);
  const auto entry = reinterpret_cast<Entry>(const_cast<void*>(FindPrinted(key, source, kForHost)));
  Require(grids.size() == 2, "the grids");
  for (size_t index = 0; index < results.size(); ++index) AskForHugePages(**results.get<Buffer>(index));
  const std::vector<uint64_t> words = PackArguments(operands, results, offsets, sizes);
  return RunTasks(pool, CountWorkers(pool, grids[0], grids[1]), grids[0], 0,
                  [=](int64_t task, void*) { entry(words.data(), task); });
}

}  // namespace
}  // namespace jgs

#define JGS_LAUNCH_ARGUMENTS            \
  RemainingArgs()                       \
      .RemainingRets()                  \
      .Attr<std::string_view>("key")    \
      .Attr<std::string_view>("source") \
      .Attr<std::string_view>("names")  \
      .Attr<jgs::Numbers>("grids")      \
      .Attr<jgs::Numbers>("offsets")    \
      .Attr<jgs::Numbers>("sizes")

JGS_BOUND(jgs_cuda_initialize, jgs::Initialize,
          xla::ffi::Ffi::BindInitialize().Ctx<xla::ffi::PlatformStream<void*>>().Attrs());
JGS_BOUND(jgs_cuda_launch, jgs::LaunchOnGpu,
          xla::ffi::Ffi::Bind().Ctx<xla::ffi::PlatformStream<void*>>().JGS_LAUNCH_ARGUMENTS,
          {xla::ffi::Traits::kCmdBufferCompatible});
JGS_BOUND(jgs_host_launch, jgs::LaunchOnHost, xla::ffi::Ffi::Bind().JGS_LAUNCH_ARGUMENTS);
JGS_BOUND(jgs_cpu_launch, jgs::LaunchOnCpu,
          xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().JGS_LAUNCH_ARGUMENTS);
