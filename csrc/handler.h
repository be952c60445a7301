// What all handlers share: reading and checking XLA's buffers, and turning failures into errors.
//
// A handler checks every size before a kernel runs, since a serialised program can call it with any shapes.
// An array with no elements stands for an absent one.
#pragma once

#include <sys/mman.h>

#include <new>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "parallel.h"
#include "problems.h"

#define JGS_EXPORT extern "C" __attribute__((visibility("default")))

// Exports `symbol`, which calls `function` with the arguments that the binding names.
#define JGS_BOUND(symbol, function, ...)                \
  JGS_EXPORT XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, jgs::Guarded<function>::Call, __VA_ARGS__)

// The same for a CPU kernel, whose `function` takes a `Call`.
#define JGS_HANDLER(symbol, function)          \
  JGS_BOUND(symbol, jgs::Call::Into<function>, \
            xla::ffi::Ffi::Bind().Ctx<xla::ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs())

namespace jgs {

using Buffer = ffi::AnyBuffer;

template <auto kFunction>
struct Guarded;

// `Result` is an `ffi::Error` or an `ffi::Future`.
template <class Result, class... Arguments, Result (*kFunction)(Arguments...)>
struct Guarded<kFunction> {
  static Result Call(Arguments... arguments) {
    try {
      return kFunction(arguments...);
    } catch (const std::bad_alloc&) {
      return Failure(ffi::Error(ffi::ErrorCode::kResourceExhausted, "jgs: out of memory in a CPU kernel"));
    } catch (const std::exception& error) {
      return Failure(ffi::Error::InvalidArgument(error.what()));
    }
  }

  static Result Failure(ffi::Error error) {
    if constexpr (std::is_same_v<Result, ffi::Error>) {
      return error;
    } else {
      return Finished(error);
    }
  }
};

inline void Require(bool condition, const char* name) {
  if (condition) return;
  throw std::invalid_argument(std::string("jgs: a CPU kernel got the wrong shape, type or value for ") +
                              name);
}

inline void RequireCount(int64_t count, const char* name) { Require(0 <= count && count <= INT32_MAX, name); }

template <class T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  const auto value = attributes.get<T>(name);
  Require(value.has_value(), name);
  return *value;
}

// A large result is freshly mapped on every call, and faulting it in by small pages can take longer than the
// kernel does.
inline void AskForHugePages([[maybe_unused]] const Buffer& buffer) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t data = reinterpret_cast<uintptr_t>(buffer.untyped_data());
  const uintptr_t begin = (data + kHugePage - 1) & -kHugePage,
                  end = (data + buffer.size_bytes()) & -kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// The arguments of a CPU kernel. Operands and results are taken in order, and attributes by name.
struct Call {
  template <ffi::Future (*kHandler)(Call&)>
  static ffi::Future Into(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
    Call call{pool, operands, results, attributes};
    return kHandler(call);
  }

  Buffer Operand() {
    auto buffer = operands.get<Buffer>(next_operand++);
    Require(buffer.has_value(), "the number of operands");
    return *buffer;
  }

  Buffer Result() {
    auto result = results.get<Buffer>(next_result++);
    Require(result.has_value(), "the number of results");
    AskForHugePages(**result);
    return **result;
  }

  int64_t Number(const char* name) const { return Attribute<int64_t>(attributes, name); }

  // A number that must be from 0 to INT32_MAX.
  int64_t Count(const char* name) const {
    const int64_t count = Number(name);
    RequireCount(count, name);
    return count;
  }

  ffi::ThreadPool pool;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
  size_t next_operand = 0, next_result = 0;
};

inline int64_t Size(const Buffer& buffer) { return buffer.element_count(); }

inline int64_t Extent(const Buffer& buffer, size_t axis) {
  Require(axis < buffer.dimensions().size(), "a rank");
  return buffer.dimensions()[axis];
}

inline int64_t ElementBytes(const Buffer& buffer) { return ffi::ByteWidth(buffer.element_type()); }

inline Type TypeOf(const Buffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F16: return Type::kF16;
    case ffi::BF16: return Type::kBF16;
    case ffi::F32: return Type::kF32;
    case ffi::F64: return Type::kF64;
    case ffi::S32: return Type::kS32;
    case ffi::S64: return Type::kS64;
    case ffi::U32: return Type::kU32;
    case ffi::U64: return Type::kU64;
    default: throw std::invalid_argument("jgs: the CPU kernels take floats, and 32- and 64-bit integers");
  }
}

inline Type AccumulatorOf(Type type) { return type == Type::kF16 || type == Type::kBF16 ? Type::kF32 : type; }

inline bool IsFloat(Type accumulator) { return accumulator == Type::kF32 || accumulator == Type::kF64; }

template <class T = void>
T* Data(const Buffer& buffer, Type type, int64_t size, const char* name) {
  Require(Size(buffer) == size && (size == 0 || TypeOf(buffer) == type), name);
  return size == 0 ? nullptr : static_cast<T*>(buffer.untyped_data());
}

template <class T = void>
T* OptionalData(const Buffer& buffer, Type type, int64_t size, const char* name) {
  return Size(buffer) == 0 ? nullptr : Data<T>(buffer, type, size, name);
}

inline Array ReadArray(const Buffer& buffer, Type type, int64_t size, const char* name) {
  const char* data = Data<char>(buffer, type, size, name);
  return {data, data ? data + buffer.size_bytes() : nullptr, type};
}

inline Array OptionalArray(const Buffer& buffer, Type type, int64_t size, const char* name) {
  return ReadArray(buffer, type, Size(buffer) == 0 ? 0 : size, name);
}

// Takes a layout, and then the operands start, stop, source, edge and node. Each of those may be part of a
// longer array. The layout has the number of rows, and then where each part begins.
inline Rows ReadRows(Call& call, int64_t num_sources, int64_t num_edges) {
  const int32_t* layout = Data<int32_t>(call.Operand(), Type::kS32, 6, "the layout of the rows");
  const int64_t num_rows = *layout++;
  RequireCount(num_rows, "the number of rows");
  RequireCount(num_edges, "the number of edges");
  const auto part = [&](int64_t size, bool is_optional, const char* name) -> const int32_t* {
    const Buffer whole = call.Operand();
    const int64_t offset = *layout++;
    if (is_optional && Size(whole) == 0) return nullptr;
    Require(0 <= offset && offset + size <= Size(whole), name);
    return Data<int32_t>(whole, Type::kS32, Size(whole), name) + offset;
  };
  return {part(num_rows, false, "start"),
          part(num_rows, false, "stop"),
          part(num_edges, true, "source"),
          part(num_edges, true, "edge"),
          part(num_rows, true, "node"),
          num_rows,
          num_sources,
          num_edges};
}

}  // namespace jgs
