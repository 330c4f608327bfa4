// Finds the instruction sets that this processor and its operating system support.
#include "kernels.h"
#include "platform.h"

#ifdef FASTPATCH_X86
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif

namespace fastpatch {

#ifdef FASTPATCH_X86
namespace {

struct Leaf {
  unsigned a, b, c, d;
};

Leaf cpuid(unsigned number) {
  Leaf leaf{};
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&leaf), number, 0);
#else
  __cpuid_count(number, 0, leaf.a, leaf.b, leaf.c, leaf.d);
#endif
  return leaf;
}

unsigned saved_registers() {
#ifdef _MSC_VER
  return static_cast<unsigned>(_xgetbv(0));
#else
  unsigned low, high;
  __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

}  // namespace

bool cpu_has_avx2() {
  constexpr unsigned fma = 1u << 12, osxsave = 1u << 27, f16c = 1u << 29, avx2 = 1u << 5;
  return cpuid(0).a >= 7 && has(cpuid(1).c, fma | osxsave | f16c) && has(saved_registers(), 0x6) &&
         has(cpuid(7).b, avx2);
}

bool cpu_has_avx512() {
  constexpr unsigned f = 1u << 16, bw = 1u << 30, vl = 1u << 31, vbmi = 1u << 1, vnni = 1u << 11;
  return cpu_has_avx2() && has(saved_registers(), 0xE6) && has(cpuid(7).b, f | bw | vl) &&
         has(cpuid(7).c, vbmi | vnni);
}
#endif

std::vector<const Kernels*> available_kernels() {
  std::vector<const Kernels*> found;
  for (const Kernels* kernels :
       {avx512_kernels(), avx2_kernels(), neon_kernels(), scalar_kernels()}) {
    if (kernels) found.push_back(kernels);
  }
  return found;
}

}  // namespace fastpatch
