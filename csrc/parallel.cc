#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <stdexcept>
#include <thread>
#include <vector>

namespace jgs {
namespace {

// Waking a thread takes tens of microseconds, which is about the time that touching this much takes.
constexpr double kBytesPerWorker = 2 << 20;
// The index handling of an edge or a row takes about as long as touching this much.
constexpr int64_t kOverheadBytes = 64;
// How long a handler waits for the last tasks. If they end later, its thread sleeps and has to be woken,
// which cost 30 us on 16 cores. Waiting five times as long gained nothing more.
constexpr std::chrono::microseconds kLinger{200};

struct alignas(kCacheLine) Line {
  char bytes[kCacheLine];
};

struct alignas(uint64_t) Range {
  uint32_t next, end;

  uint32_t size() const { return end - next; }
};

// A worker takes tasks from the front of its own queue, and refills it with the back half of the longest
// other one. Workers on neighbouring tasks would fault on the same fresh huge page, each zeroing a copy.
struct alignas(kCacheLine) Queue {
  std::atomic<Range> range;
};

class Job {
 public:
  Job(int64_t workers, int64_t tasks, int64_t scratch_bytes, std::function<void(int64_t, void*)> run)
      : queues_(workers),
        scratch_lines_(CeilDiv(scratch_bytes, kCacheLine)),
        scratch_(new Line[workers * scratch_lines_]),
        run_(std::move(run)),
        remaining_(tasks),
        unfinished_(tasks) {
    for (int64_t worker = 0; worker < workers; ++worker) {
      queues_[worker].range = {uint32_t(tasks * worker / workers), uint32_t(tasks * (worker + 1) / workers)};
    }
  }

  ffi::Future Completion() { return ffi::Future(remaining_); }

  // Tasks are counted rather than workers, so a thread that wakes after the end delays nothing.
  void Work(size_t worker) {
    std::atomic<Range>& queue = queues_[worker].range;
    int64_t done = 0;
    do {
      for (Range range; (range = queue.load()).size();) {
        if (!queue.compare_exchange_weak(range, {range.next + 1, range.end})) continue;
        Line* const scratch = scratch_.get() + worker * scratch_lines_;
        if (done == 0) std::fill_n(scratch, scratch_lines_, Line{});
        run_(range.next, scratch);
        ++done;
      }
    } while (Refill(queue));
    if (done == 0) return;
    remaining_.CountDown(done);
    unfinished_ -= done;
  }

  // Once `Work` has returned, every unfinished task belongs to a thread that is running.
  void Linger() const {
    const auto until = std::chrono::steady_clock::now() + kLinger;
    while (unfinished_ && std::chrono::steady_clock::now() < until) std::this_thread::yield();
  }

 private:
  bool Refill(std::atomic<Range>& queue) {
    while (true) {
      Queue* victim = nullptr;
      Range longest{0, 0};
      for (Queue& other : queues_) {
        if (const Range range = other.range.load(); range.size() > longest.size()) {
          victim = &other;
          longest = range;
        }
      }
      if (!victim) return false;
      const uint32_t middle = longest.next + longest.size() / 2;
      if (victim->range.compare_exchange_weak(longest, {longest.next, middle})) {
        queue = {middle, longest.end};
        return true;
      }
    }
  }

  std::vector<Queue> queues_;
  int64_t scratch_lines_;
  std::unique_ptr<Line[]> scratch_;  // each worker zeroes its own, which can take megabytes
  std::function<void(int64_t, void*)> run_;
  ffi::CountDownPromise remaining_;
  std::atomic<int64_t> unfinished_;  // the same count, which the promise does not show
};

}  // namespace

int64_t CountWorkers(const ffi::ThreadPool& pool, int64_t items, int64_t bytes) {
  const double wanted = double(items) * double(bytes + kOverheadBytes) / kBytesPerWorker;
  if (wanted < 2) return 1;
  return int64_t(std::min(wanted, double(std::max<int64_t>(pool.num_threads(), 1))));
}

ffi::Future RunTasks(ffi::ThreadPool& pool, int64_t workers, int64_t tasks, int64_t scratch_bytes,
                     std::function<void(int64_t, void*)> run) {
  if (tasks == 0) return Finished();
  if (tasks > UINT32_MAX) throw std::length_error("jgs: too many tasks for a CPU kernel. Split the batch.");
  workers = std::min(workers, tasks);
  auto job = std::make_shared<Job>(workers, tasks, scratch_bytes, std::move(run));
  ffi::Future completion = job->Completion();
  try {
    for (int64_t worker = 1; worker < workers; ++worker) pool.Schedule([job, worker] { job->Work(worker); });
  } catch (...) {
    // Reporting an error would let XLA free the buffers under the workers that did start. They and this
    // thread take over the tasks of the others, so the job still completes.
  }
  job->Work(0);
  job->Linger();
  return completion;
}

ffi::Future Finished(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  if (error.success()) {
    promise.SetAvailable();
  } else {
    promise.SetError(std::move(error));
  }
  return future;
}

}  // namespace jgs
