// Finds the machine code of a printed kernel.
//
// A program holds a kernel's source, and so it also runs in another process or on another machine. Python
// compiles that source (jgs/_compiler/build.py), and has usually begun to while the program was lowered.
#pragma once

#include <string_view>

#include "handler.h"

namespace jgs {

// What to compile for, besides a GPU's compute capability such as 90. jgs/_compiler/build.py has the same.
constexpr int kForHost = 0, kForFirstGpu = 1;

// The address of `jgs_entry` for the host, and of a cubin for a GPU. `key` stands for `source`. It throws if
// the source cannot be compiled.
const void* FindPrinted(std::string_view key, std::string_view source, int target);

inline const void* FindPrinted(const ffi::Dictionary& attributes, int target) {
  return FindPrinted(Attribute<std::string_view>(attributes, "key"),
                     Attribute<std::string_view>(attributes, "source"), target);
}

}  // namespace jgs
