// Zeroes the padding's rows of an array on edges, in place. It follows cpu.h or cuda.h.
#pragma once

struct PaddingArguments {
  const int* destinations;  // negative for padding
  const uint8* given;       // the same memory as `rows`
  uint8* rows;
  int64 num_edges;
};

#ifdef JGS_KERNEL
// Each thread looks at one edge, and its whole warp clears the row.
template <int64 kBytes, int kThreads>
JGS_INLINE void ClearPadding(const PaddingArguments& a) {
  using Unit = Pack<uint8, kBytes % 16 == 0 ? 16 : kBytes % 4 == 0 ? 4 : 1>;
  const int64 edge = int64(blockIdx.x) * kThreads + threadIdx.x, first = edge - threadIdx.x % 32;
  for (uint32 rest = __ballot_sync(~0u, edge < a.num_edges && a.destinations[edge] < 0); rest;
       rest &= rest - 1) {
    Unit* const row = (Unit*)(a.rows + (first + __ffs(rest) - 1) * kBytes);
    for (int c = threadIdx.x % 32; c < kBytes / sizeof(Unit); c += 32) Write(row + c, Unit{});
  }
}
#else
template <int64 kBytes, int kEdges>
JGS_INLINE void ClearPadding(const PaddingArguments& a, int64 task) {
  for (int64 edge = task * kEdges; edge < (task + 1) * kEdges && edge < a.num_edges; ++edge) {
    if (a.destinations[edge] < 0) __builtin_memset(a.rows + edge * kBytes, 0, kBytes);
  }
}
#endif
