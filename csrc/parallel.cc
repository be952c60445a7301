#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

namespace jgs {
namespace {

// Waking a thread takes tens of microseconds, which is about the time that touching this much takes.
constexpr double kBytesPerWorker = 2 << 20;
// The index handling of an edge or a row takes about as long as touching this much.
constexpr int64_t kOverheadBytes = 64;

struct alignas(kCacheLine) Line {
  char bytes[kCacheLine];
};

// A worker starts on its own stretch of tasks and then helps with the others'. Dealing all tasks from one
// counter would make every thread fault on the same fresh huge page of the output, each zeroing a copy.
struct alignas(kCacheLine) Stretch {
  std::atomic<int64_t> next;
  int64_t end;
};

class Job {
 public:
  Job(int64_t workers, int64_t tasks, int64_t scratch_bytes, std::function<void(int64_t, void*)> run)
      : stretches_(workers),
        scratch_lines_(CeilDiv(scratch_bytes, kCacheLine)),
        scratch_(workers * scratch_lines_),
        run_(std::move(run)),
        remaining_(tasks) {
    for (int64_t worker = 0; worker < workers; ++worker) {
      stretches_[worker].next = tasks * worker / workers;
      stretches_[worker].end = tasks * (worker + 1) / workers;
    }
  }

  ffi::Future Completion() { return ffi::Future(remaining_); }

  // Tasks are counted rather than workers, so a thread that wakes after the end delays nothing.
  void Work(size_t worker) {
    int64_t done = 0;
    for (size_t step = 0; step < stretches_.size(); ++step) {
      Stretch& stretch = stretches_[(worker + step) % stretches_.size()];
      for (int64_t task; (task = stretch.next.fetch_add(1, std::memory_order_relaxed)) < stretch.end;
           ++done) {
        run_(task, scratch_.data() + worker * scratch_lines_);
      }
    }
    if (done > 0) remaining_.CountDown(done);
  }

 private:
  std::vector<Stretch> stretches_;
  int64_t scratch_lines_;
  std::vector<Line> scratch_;
  std::function<void(int64_t, void*)> run_;
  ffi::CountDownPromise remaining_;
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
  workers = std::min(workers, tasks);
  auto job = std::make_shared<Job>(workers, tasks, scratch_bytes, std::move(run));
  ffi::Future completion = job->Completion();
  for (int64_t worker = 1; worker < workers; ++worker) pool.Schedule([job, worker] { job->Work(worker); });
  job->Work(0);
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
