// What a printed CPU kernel exports, and what csrc/message_handler.cc calls it with.
#pragma once

namespace jgs {

struct MessageCall {
  void* const* arrays;  // the inputs, the sums, what is stored for each edge, and the outer sums
  const int* others;    // at each position, the node at the other end; out of range for padding
  const int* edges;     // at each position, the edge's number; null if that is the position
  long long num_others, num_edges;
};

// The positions `begin <= k < end` of the row of a node.
struct Span {
  long long row, begin, end;
};

// Where a walk may write, besides the arrays.
struct Room {
  void* partials;   // a partial sum for each span
  void* buffers;    // the thread's own, of `buffer_bytes`
  long long chunk;  // which part of each outer sum it adds to
};

// How a row's sum meets the output: it replaces it, is added to it, or makes it NaN after a false
// `sorted=True`.
enum class Ending { kStore, kAdd, kVoid };

struct PrintedKernel {
  // Sums the edges of up to `most_spans` spans, and stores their values.
  void (*walk)(const MessageCall&, const Span* spans, int count, const Room&);
  // Writes a row of every sum from `count` consecutive partial sums.
  void (*finish)(const MessageCall&, long long row, const void* partials, long long count, Ending);
  long long most_spans, partial_bytes, buffer_bytes;
  long long work;  // an edge takes about as long as touching this many bytes
};

}  // namespace jgs
