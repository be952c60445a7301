// Stands in for a GPU, so that printed CUDA runs on a CPU: this is `backend="pallas_interpret"`.
//
// The thread blocks run one after another, and each thread of a block is a coroutine. A thread runs until it
// has to wait at a barrier or a shuffle, so it gets as far ahead of the others as it may, and a missing
// barrier shows.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <ucontext.h>

namespace host {

// The threads of a block share the stacks' memory, of which only what they use is ever touched.
constexpr int kMostThreads = 512, kStacksBytes = 512 << 20;

// The threads that meet are known by the first of them.
struct Barrier {
  int arrived, round;
};

struct Block {
  ucontext_t scheduler, threads[kMostThreads];
  bool finished[kMostThreads];
  const int* awaited[kMostThreads];  // a waiting thread's barrier's round, which it saw at `seen`
  int seen[kMostThreads];
  Barrier whole, named[16], in_warp[kMostThreads][33];
  uint64 offered[2][kMostThreads];
  int turn[kMostThreads];
  float tiles[kMostThreads][6];
  int size;
  void (*kernel)(const void*);
  const void* arguments;
};

struct Index {
  uint32 x;
};

static thread_local Block* block;

}  // namespace host

static thread_local host::Index threadIdx, blockIdx, gridDim;

namespace host {

static void Wait(Barrier& barrier, int count) {
  if (++barrier.arrived == count) {
    barrier = {0, barrier.round + 1};
    return;
  }
  block->awaited[threadIdx.x] = &barrier.round, block->seen[threadIdx.x] = barrier.round;
  swapcontext(&block->threads[threadIdx.x], &block->scheduler);
}

static void WaitInWarp(uint32 mask) {
  const int count = __builtin_popcount(mask);
  Wait(block->in_warp[threadIdx.x / 32 * 32 + __builtin_ctz(mask)][count], count);
}

// Gives what the 32 lanes of this warp offer.
static const uint64* Trade(uint32 mask, uint64 value) {
  uint64* const offered = block->offered[block->turn[threadIdx.x] ^= 1];
  offered[threadIdx.x] = value;
  WaitInWarp(mask);
  return offered + threadIdx.x / 32 * 32;
}

static void RunThread() {
  block->kernel(block->arguments);
  block->finished[threadIdx.x] = true;
}

static void RunBlock(char* stacks) {
  for (int thread = 0; thread < block->size; ++thread) {
    ucontext_t& context = block->threads[thread];
    context.uc_stack.ss_size = kStacksBytes / block->size;
    context.uc_stack.ss_sp = stacks + thread * context.uc_stack.ss_size;
    context.uc_link = &block->scheduler;
    makecontext(&context, RunThread, 0);
    block->finished[thread] = false, block->awaited[thread] = nullptr, block->turn[thread] = 0;
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int thread = 0; thread < block->size; ++thread) {
      if (block->finished[thread] ||
          (block->awaited[thread] && *block->awaited[thread] == block->seen[thread]))
        continue;
      threadIdx.x = thread, moved = true;
      swapcontext(&block->scheduler, &block->threads[thread]);
    }
  }
}

// Returns an error, or null.
static const char* Launch(void (*kernel)(const void*), int blocks, int threads, const void* arguments) {
  block = (Block*)calloc(1, sizeof(Block));
  char* const stacks = (char*)malloc(kStacksBytes);
  const char* error = block && stacks ? nullptr : "out of memory";
  gridDim.x = blocks;
  for (int thread = 0; thread < threads && !error; ++thread) getcontext(&block->threads[thread]);
  for (int number = 0; number < blocks && !error; ++number) {
    block->size = threads, block->kernel = kernel, block->arguments = arguments, blockIdx.x = number;
    RunBlock(stacks);
    for (int thread = 0; thread < threads; ++thread) {
      if (!block->finished[thread]) error = "a thread waits for one that has ended";
    }
  }
  free(stacks);
  free(block);
  return error;
}

}  // namespace host

#define __shared__ static thread_local

static void __syncthreads() { host::Wait(host::block->whole, host::block->size); }
static void __syncwarp(uint32 mask) { host::WaitInWarp(mask); }
static int __popc(uint32 bits) { return __builtin_popcount(bits); }
static int __ffs(uint32 bits) { return __builtin_ffs(bits); }

// No other thread runs meanwhile.
template <class T>
static T Replace(T* at, T value) {
  const T old = *at;
  return *at = value, old;
}
template <class T>
static T atomicAdd(T* at, T value) {
  return Replace(at, T(*at + value));
}
static uint32 atomicMax(uint32* at, uint32 value) { return Replace(at, *at > value ? *at : value); }
static uint32 atomicOr(uint32* at, uint32 value) { return Replace(at, *at | value); }
static int atomicCAS(int* at, int expected, int value) { return Replace(at, *at == expected ? value : *at); }

template <class T>
static T __shfl_sync(uint32 mask, T value, int lane) {
  uint64 word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  __builtin_memcpy(&value, host::Trade(mask, word) + lane, sizeof value);
  return value;
}
template <class T>
static T __shfl_xor_sync(uint32 mask, T value, int apart) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ apart);
}
static int __reduce_add_sync(uint32 mask, int value) {
  const uint64* const all = host::Trade(mask, value);
  int sum = 0;
  for (int lane = 0; lane < 32; ++lane) sum += all[lane];
  return sum;
}
static uint32 __ballot_sync(uint32 mask, bool vote) {
  const uint64* const votes = host::Trade(mask, vote);
  uint32 result = 0;
  for (int lane = 0; lane < 32; ++lane) result |= uint32(votes[lane]) << lane;
  return result & mask;
}

// The rest is as in threads_cuda.h.

// A GPU faults on an access that is not aligned to its size.
static void RequireAligned(const void* at, uint64 bytes) {
  if (uint64(at) % bytes == 0) return;
  fputs("jgs: a printed kernel made a misaligned access\n", stderr);
  abort();
}
template <class T>
static T Read(const T* from) {
  RequireAligned(from, sizeof(T));
  return *from;
}
template <class T>
static void Write(T* to, const T& value) {
  RequireAligned(to, sizeof(T));
  *to = value;
}

static void MeetAt(int barrier, int threads) { host::Wait(host::block->named[barrier], threads); }

#ifndef JGS_SHARED_KB
#define JGS_SHARED_KB 227
#endif
constexpr int kSharedBytes = JGS_SHARED_KB << 10;
#define JGS_LARGE_SHARED(kernel, Type)         \
  static_assert(sizeof(Type) <= kSharedBytes); \
  __shared__ Type large_shared[1];

static void PrefetchLine(const void*) {}

static int64 Opaque(int64 value) { return value; }

static void MultiplyTiles(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  const int lane = threadIdx.x % 32;
  float (*const tiles)[6] = host::block->tiles + (threadIdx.x - lane);
  for (int i = 0; i < 6; ++i) tiles[lane][i] = FromBits(Bits(i < 4 ? a[i] : b[i - 4]) & ~0x1fffu);
  __syncwarp(~0u);
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      sum[i] += tiles[lane / 4 * 4 + k % 4][i / 2 + k / 4 * 2] *
                tiles[(lane % 4 * 2 + i % 2) * 4 + k % 4][4 + k / 4];
    }
  }
  __syncwarp(~0u);
}

#define JGS_KERNEL(name, ...) static void name(const Arguments& a)
// Exports the kernels, in the order of their launches, as csrc/launch_handler.cc calls them.
#define JGS_EXPORT(...)                                                                          \
  extern "C" const char* jgs_entry(int launch, int blocks, int threads, const void* arguments) { \
    void (*const kernels[])(const Arguments&) = {__VA_ARGS__};                                   \
    return host::Launch((void (*)(const void*))kernels[launch], blocks, threads, arguments);     \
  }
