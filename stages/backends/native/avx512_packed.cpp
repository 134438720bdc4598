// Products with packed weights on x86 processors with AVX-512. They give the bits of the AVX2 kernels'.
#include "interface.h"

#if defined(__x86_64__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx512f"))), apply_to = function)
#else
#pragma GCC target("avx512f")
#endif

namespace {
constexpr int kLanes = 16;
#include "types.h"

inline Vec splat(float x) { return _mm512_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Vec widen(const Half* from) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i*)from)); }
inline Bits extend(const uint16_t* from) { return (Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const __m256i*)from)); }
inline Bits extend(const uint8_t* from) { return (Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)); }

// One register holds the values of all FP4 codes, and the lookup reads only the low 4 bits of each index.
#define LOOK_UP(table, indices) _mm512_permutexvar_ps((__m512i)(indices), table)
#include "packed.h"
}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

void multiply_wide(const PackedProduct& c) { multiply_packed(c); }
#endif
