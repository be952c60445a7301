// Runs independent tasks on XLA's thread pool.
//
// Nothing ever blocks: the pool's threads also run the handlers, so a handler that blocked could starve its
// own tasks. The pool can only be reached until the handler returns, so work with several phases is
// several custom calls.
#pragma once

#include <cstdint>
#include <functional>

#include "xla/ffi/api/ffi.h"

namespace jgs {

namespace ffi = xla::ffi;

constexpr int64_t kCacheLine = 64;

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// How many threads are worth waking for `items` edges or rows that each touch `bytes` of memory.
int64_t CountWorkers(const ffi::ThreadPool& pool, int64_t items, int64_t bytes);

// Calls `run` once for each task, with a zero-initialised scratch area that the worker keeps between tasks.
// The calling thread is one of the workers.
ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t workers, int64_t tasks, int64_t scratch_bytes,
                     std::function<void(int64_t task, void* scratch)> run);

ffi::Future Finished(ffi::Error error = ffi::Error::Success());

}  // namespace jgs
