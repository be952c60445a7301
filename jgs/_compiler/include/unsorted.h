// Sums a few floats for each edge by unsorted ids, with atomics and yet with the same bits on every run.
//
// Integers give one sum in any order. So one launch finds the greatest exponent among each result's terms,
// and the next adds the terms up as 64-bit multiples of a unit far below that.
#pragma once

constexpr int kUnsortedThreads = 512, kEntries = 4096, kAtOnce = 4;
constexpr uint32 kNotFinite = 255;  // an exponent

template <class Stored>
struct UnsortedArguments {
  const int* destinations;  // negative for padding
  const int* sources;       // null if each edge has a row of `terms`
  const Stored* terms;
  Stored* out;
  uint64* sums;
  uint32* tops;
  int64 num_results, num_terms;
  int64 bits;  // of the greatest term, such that no sum overflows
};

template <int kWidth, class Stored>
struct Unsorted {
  using Arguments = UnsortedArguments<Stored>;

  JGS_INLINE int64 Thread() { return int64(blockIdx.x) * kUnsortedThreads + threadIdx.x; }
  JGS_INLINE double PowerOfTwo(int exponent) { return FromBits(uint64(1023 + exponent) << 52); }

  // Atomics on one address wait for each other. So a block first joins terms in shared memory, for those
  // results that are the first to ask for their entry there, which a hub nearly always is.
  template <class Prepare, class Near, class Far>
  JGS_INLINE void Scatter(const Arguments& a, Prepare prepare, Near near, Far far) {
    __shared__ int owners[kEntries];
    __shared__ uint32 low[kEntries], high[kEntries];
    for (int entry = threadIdx.x; entry < kEntries; entry += kUnsortedThreads)
      owners[entry] = -1, low[entry] = high[entry] = 0;
    __syncthreads();
    const uint32 threads = gridDim.x * kUnsortedThreads;
    for (uint32 first = Thread(); first < a.num_terms; first += kAtOnce * threads) {
      int results[kAtOnce];
      uint64 values[kAtOnce];
      UNROLLED(i, kAtOnce) {
        const uint32 at = first + i * threads < a.num_terms ? first + i * threads : first, edge = at / kWidth;
        const int row = Read(a.destinations + edge), source = a.sources ? Read(a.sources + edge) : edge;
        const bool exists = first + i * threads < a.num_terms && uint32(row) < uint32(a.num_results) / kWidth;
        results[i] = exists ? row * kWidth + at % kWidth : -1;
        const float term = Widen(Read(a.terms + int64(source < 0 ? 0 : source) * kWidth + at % kWidth));
        values[i] = prepare(term, exists ? results[i] : 0);
      }
      UNROLLED(i, kAtOnce) {
        if (results[i] < 0) continue;
        const int entry = results[i] % kEntries, owner = atomicCAS(owners + entry, -1, results[i]);
        owner < 0 || owner == results[i] ? near(low + entry, high + entry, values[i])
                                         : far(results[i], values[i]);
      }
    }
    __syncthreads();
    for (int entry = threadIdx.x; entry < kEntries; entry += kUnsortedThreads) {
      if (owners[entry] >= 0) far(owners[entry], uint64(high[entry]) << 32 | low[entry]);
    }
  }

  JGS_INLINE void Clear(const Arguments& a) {
    if (Thread() < a.num_results) a.sums[Thread()] = a.tops[Thread()] = 0;
  }

  JGS_INLINE void FindTops(const Arguments& a) {
    Scatter(
        a, [](float term, int) -> uint64 { return Bits(term) >> 23 & 255; },
        [](uint32* low, uint32*, uint32 exponent) { atomicMax(low, exponent); },
        [&](int result, uint32 exponent) {
          // With many terms for each result, looking first spares most atomics.
          const bool looks = a.num_terms > 8 * a.num_results;
          if (!looks || exponent > *(volatile uint32*)(a.tops + result)) atomicMax(a.tops + result, exponent);
        });
  }

  // Where a term is not finite, the sum's halves count those that are +inf and -inf. NaN counts as both.
  JGS_INLINE void Add(const Arguments& a) {
    const auto in_units = [&](float term, int result) -> uint64 {
      const uint32 top = Read(a.tops + result);
      if (top < kNotFinite) return int64(term * PowerOfTwo(a.bits + 126 - top));
      return !(term < FromBits(0x7f800000u)) | uint64(!(term > FromBits(0xff800000u))) << 32;
    };
    const auto near = [](uint32* low, uint32* high, uint64 units) {
      atomicAdd(high, uint32((atomicAdd(low, uint32(units)) + units) >> 32));
    };
    Scatter(a, in_units, near, [&](int result, uint64 units) { atomicAdd(a.sums + result, units); });
  }

  JGS_INLINE void Finish(const Arguments& a) {
    if (Thread() >= a.num_results) return;
    const int64 sum = a.sums[Thread()], top = a.tops[Thread()];
    const float unbounded = FromBits(!uint32(sum) ? 0xff800000u : sum >> 32 ? 0x7fc00000u : 0x7f800000u);
    Put(a.out[Thread()], top < kNotFinite ? float(sum * PowerOfTwo(top - 126 - a.bits)) : unbounded);
  }
};
