// Compiler and processor differences.
#pragma once

#include <cstdint>

#if defined(__x86_64__) || defined(_M_X64)
#define FASTPATCH_X86 1
#elif defined(__aarch64__) || defined(_M_ARM64)
#define FASTPATCH_ARM 1
#endif

// A target region compiles its functions for an instruction set. Per-file compiler flags would also
// reach the standard library's inline functions, and the linker could then pick those everywhere.
#define FASTPATCH_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FASTPATCH_BEGIN_TARGET(features) \
  FASTPATCH_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FASTPATCH_END_TARGET FASTPATCH_PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define FASTPATCH_BEGIN_TARGET(features) \
  FASTPATCH_PRAGMA(GCC push_options) FASTPATCH_PRAGMA(GCC target(features))
#define FASTPATCH_END_TARGET FASTPATCH_PRAGMA(GCC pop_options)
#else
#define FASTPATCH_BEGIN_TARGET(features)
#define FASTPATCH_END_TARGET
#endif

#ifdef _MSC_VER
#define FASTPATCH_INLINE __forceinline
#define FASTPATCH_OUT_OF_LINE __declspec(noinline)
#else
#define FASTPATCH_INLINE inline __attribute__((always_inline))
#define FASTPATCH_OUT_OF_LINE __attribute__((noinline))
#endif

// Keeps a running sum in its register. GCC would otherwise hold all the products, and spill them.
#if defined(__GNUC__) && !defined(__clang__)
#define FASTPATCH_SETTLE(vector) __asm__("" : "+v"(vector))
#else
#define FASTPATCH_SETTLE(vector)
#endif

#ifdef FASTPATCH_X86
#if defined(__GNUC__) && !defined(__clang__)
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

namespace fastpatch {
bool cpu_has_avx2();
bool cpu_has_avx512();
}  // namespace fastpatch
#endif

namespace fastpatch {
FASTPATCH_INLINE void prefetch([[maybe_unused]] uintptr_t address) {
#ifdef __GNUC__
  __builtin_prefetch(reinterpret_cast<const void*>(address));
  // Without this, GCC deletes calls to a function that does nothing but prefetch.
  __asm__ volatile("");
#elif defined(FASTPATCH_X86)
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T0);
#endif
}
}  // namespace fastpatch
