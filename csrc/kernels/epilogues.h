// What can happen to a tile of finished rows on its way from a worker's scratch to the result: rounding to
// a half type, or multiplication by a matrix.
#pragma once

#include "../problems.h"
#include "simd.h"

namespace jgs {
namespace {

using Floats = Narrow<float>;
using Words = Vector<uint32_t, kLanes<Floats>>;

// Both roundings go to the nearest value, and to the even one on a tie.
JGS_INLINE Words RoundToBFloat16(Floats values) {
  const Words bits = BitCast<Words>(values);
  return values != values ? Splat<Words>(0x7fc0) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

JGS_INLINE Words RoundToFloat16(Floats values) {
  const Words bits = BitCast<Words>(values), magnitude = bits & 0x7fffffff;
  const Floats absolute = BitCast<Floats>(magnitude);
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  // Floats just above a half are as far apart as float16's subnormals, so the addition does the rounding.
  const Words subnormal = BitCast<Words>(absolute + 0.5f) - BitCast<uint32_t>(0.5f);
  Words rounded = absolute < 0x1p-14f ? subnormal : normal;
  rounded = absolute >= 0x1p16f ? Splat<Words>(0x7c00) : rounded;
  rounded = values != values ? Splat<Words>(0x7e00) : rounded;
  return rounded | (bits >> 16 & 0x8000);
}

void RoundToHalf(const float* from, int64_t count, Type type, uint16_t* to) {
  for (int64_t done = 0; done < count; done += kLanes<Floats>) {
    const Floats values = LoadWithin<Floats>(from + done, from + count);
    const Words rounded = type == Type::kBF16 ? RoundToBFloat16(values) : RoundToFloat16(values);
    StoreFirst(to + done, __builtin_convertvector(rounded, Vector<uint16_t, kLanes<Floats>>), count - done);
  }
}

// The product keeps kBlockRows by 2 vectors of sums in registers, which leaves three for its operands.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kBlockRows = 12;
#else
constexpr int kBlockRows = 6;
#endif

// out[rows, out_width] = tile[rows, width] @ panels. The tile is readable up to a multiple of kBlockRows
// rows.
template <class T>
void MultiplyTile(const T* tile, int64_t rows, int64_t width, const T* panels, int64_t out_width, T* out) {
  using V = Vector<T, kVectorBytes / sizeof(T)>;
  constexpr int kStep = kLanes<V>;
  static_assert(kPanelWidth % (2 * kStep) == 0);
  for (int64_t column = 0; column < out_width; column += 2 * kStep) {
    const T* panel = panels + column / kPanelWidth * width * kPanelWidth + column % kPanelWidth;
    for (int64_t first = 0; first < rows; first += kBlockRows) {
      const T* block = tile + first * width;
      V left[kBlockRows], right[kBlockRows];
      JGS_UNROLL for (int row = 0; row < kBlockRows; ++row) left[row] = right[row] = V{};
      for (int64_t d = 0; d < width; ++d) {
        const V left_weights = Load<V>(panel + d * kPanelWidth);
        const V right_weights = Load<V>(panel + d * kPanelWidth + kStep);
        JGS_UNROLL for (int row = 0; row < kBlockRows; ++row) {
          const V value = Splat<V>(block[row * width + d]);
          left[row] = MultiplyAdd(value, left_weights, left[row]);
          right[row] = MultiplyAdd(value, right_weights, right[row]);
        }
      }
      JGS_UNROLL for (int row = 0; row < kBlockRows; ++row) {
        if (first + row >= rows) continue;
        T* to = out + (first + row) * out_width + column;
        StoreFirst(to, left[row], out_width - column);
        if (out_width - column > kStep) StoreFirst(to + kStep, right[row], out_width - column - kStep);
      }
    }
  }
}

}  // namespace
}  // namespace jgs
