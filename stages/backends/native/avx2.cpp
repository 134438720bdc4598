// The kernels for x86 processors with AVX2, FMA and F16C.
#include "interface.h"

#if defined(__x86_64__)
#include <immintrin.h>

#if defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma,f16c"))), apply_to = function)
#else
#pragma GCC target("avx2,fma,f16c")
#endif

namespace {
constexpr int kLanes = 8;
#include "types.h"

inline Vec splat(float x) { return _mm256_set1_ps(x); }
inline Vec multiply_add(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Vec widen(const Half* from) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)); }
inline Bits extend(const uint16_t* from) { return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from)); }
inline Bits extend(const uint8_t* from) { return (Bits)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)); }
inline void narrow(float x, Half* to) { to->bits = _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
inline void interleave(Vec even, Vec odd, float* to) {
  const Vec low = _mm256_unpacklo_ps(even, odd), high = _mm256_unpackhi_ps(even, odd);
  _mm256_storeu_ps(to, _mm256_permute2f128_ps(low, high, 0x20));
  _mm256_storeu_ps(to + kLanes, _mm256_permute2f128_ps(low, high, 0x31));
}

// One register holds the sizes of all FP4 codes, and the lookup reads only the low 3 bits of each index.
#define LOOK_UP_SIZE(table, indices) _mm256_permutevar8x32_ps(table, (__m256i)(indices))
#define WIDE_PRODUCTS  // see avx512.cpp and avx512_packed.cpp
#include "tile.h"
#include "packed.h"
#include "linear.h"
#include "attention.h"
#include "latent.h"
#include "delta.h"
#include "layers.h"
#include "choice.h"
}  // namespace

#if defined(__clang__)
#pragma clang attribute pop
#endif

const Kernels kAvx2 = {linear, attention, latent, recur, layers, read_through, choose, likeliest, rank};
#endif
