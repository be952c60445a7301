// What jgs/_backends/products.py passes to the kernel for a matrix's gradient, on a CPU and on a GPU.
#pragma once

template <class Left, class Right, class Sum>
struct OuterSumArguments {
  const int* destinations;  // negative for padding
  const Left* left;
  const Right* right;
  Sum* partial;  // [chunks, left's columns, right's columns]
  int64 num_rows, rows_per_chunk;
};
