// The instructions of a GPU that CUDA C++ has no portable name for. threads_host.h stands in for them.
#pragma once

template <int kBytes>
struct Word;
// clang-format off
template <> struct Word<1> { using Type = uint8; };
template <> struct Word<2> { using Type = uint16; };
template <> struct Word<4> { using Type = uint32; };
template <> struct Word<8> { using Type = uint2; };
template <> struct Word<16> { using Type = uint4; };
// clang-format on

// Each of these is one access. No kernel writes what it reads, so a load can take the read-only path.
template <class T>
JGS_INLINE T Read(const T* from) {
  const auto word = __ldg((const typename Word<sizeof(T)>::Type*)from);
  return *reinterpret_cast<const T*>(&word);
}
template <class T>
JGS_INLINE void Write(T* to, const T& value) {
  *to = value;
}

// Waits for `threads` threads of the block, which all name the same barrier from 1 to 15.
JGS_INLINE void MeetAt(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// The most shared memory that a block can have on this card.
constexpr int kSharedBytes = (__CUDA_ARCH__ == 800                           ? 163
                              : __CUDA_ARCH__ >= 900 && __CUDA_ARCH__ < 1200 ? 227
                                                                             : 99)
                             << 10;

// More than 48 kB must be asked for at the launch. The launcher takes the number from this array's size.
#define JGS_LARGE_SHARED(kernel, Type)                              \
  static_assert(sizeof(Type) <= kSharedBytes);                      \
  extern "C" {                                                      \
  __device__ char kernel##_shared_kb[(sizeof(Type) + 1023) / 1024]; \
  }                                                                 \
  extern __shared__ Type large_shared[];

JGS_INLINE void PrefetchLine(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// Hides from the compiler that a value is the same for every edge, so that it holds nothing that follows from
// it.
JGS_INLINE int64 Opaque(int64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

// A warp's product of a [16, 8] and an [8, 8] matrix in TF32, which is added to `sum`.
// The tensor cores ignore the last 13 bits of each operand. With g = lane / 4 and
// t = lane % 4, a thread holds:
//   a    (g, t), (g + 8, t), (g, t + 4), (g + 8, t + 4)
//   b    (t, g), (t + 4, g)
//   sum  (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
JGS_INLINE void MultiplyTiles(float (&sum)[4], const float (&a)[4], const float (&b)[2]) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "
      "{%0,%1,%2,%3};"
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b[0])), "r"(__float_as_uint(b[1])));
}

#define JGS_KERNEL(name, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Arguments a)
#define JGS_EXPORT(...)
