// What a printed CPU kernel exports, and what csrc/message_handler.cc calls it with.
#pragma once

namespace jgs {

struct MessageCall {
  void* const* arrays;  // the inputs, then the sums, then what is stored for each edge
  const int* others;    // at each position, the node at the other end; out of range for padding
  const int* edges;     // at each position, the edge's number; null if that is the position
  long long num_others, num_edges;
};

// How a row's sum meets the output: it replaces it, is added to it, or makes it NaN after a false
// `sorted=True`.
enum class Ending { kStore, kAdd, kVoid };

struct PrintedKernel {
  // Sums the positions `begin <= k < end` of a row into `partial`, and stores the values of those edges.
  void (*walk)(const MessageCall&, long long row, long long begin, long long end, void* partial);
  // Writes a row of every sum from `count` consecutive partial sums.
  void (*finish)(const MessageCall&, long long row, const void* partials, long long count, Ending);
  long long partial_bytes;
  long long work;  // an edge takes about as long as touching this many bytes
};

}  // namespace jgs
