// The matrix product for several rows on x86 processors with AVX-512, where a panel's line is one vector.
//
// Each output is the same chain of multiply-adds as in tile.h, so the result has the bits of the AVX2 kernels'. Those
// still do everything else, and so a text does not depend on which of the two a processor has.
#include "interface.h"

#if defined(__x86_64__)
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns of its own intrinsics
#endif
#include <immintrin.h>

#define WIDE __attribute__((target("avx512f")))

namespace {

constexpr int kMostRows = 8, kPanels = 3;  // 24 sums, 3 lines of weights and 1 value of x take 28 of 32 registers.

template <int S>
WIDE inline __m512 read(const char* line) {
  if constexpr (S == kFloat32) return _mm512_loadu_ps(line);
  const __m256i bits = _mm256_loadu_si256((const __m256i*)line);
  if constexpr (S == kFloat16) return _mm512_cvtph_ps(bits);
  return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(bits), 16));
}

template <int S>
constexpr long kLineBytes = kPanel * (S == kFloat32 ? 4 : 2);

// Multiplies R rows by P panels that lie `gap` panels apart.
template <int R, int P, int S>
WIDE void tile(const float* x, long inputs, const char* w, long gap, float* y, long stride) {
  __m512 sums[R][P] = {};
  for (long k = 0; k < inputs; ++k, w += kLineBytes<S>) {
    __m512 lines[P];
#pragma GCC unroll 8
    for (int p = 0; p < P; ++p) {
      __builtin_prefetch(w + p * gap * inputs * kLineBytes<S> + kAheadBytes);
      lines[p] = read<S>(w + p * gap * inputs * kLineBytes<S>);
    }
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r) {
      const __m512 factor = _mm512_set1_ps(x[r * inputs + k]);
#pragma GCC unroll 8
      for (int p = 0; p < P; ++p) sums[r][p] = _mm512_fmadd_ps(factor, lines[p], sums[r][p]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 8
    for (int p = 0; p < P; ++p) _mm512_storeu_ps(y + r * stride + p * gap * kPanel, sums[r][p]);
}

template <int P, int S, int... R>
void panels(const Product& c, std::integer_sequence<int, R...> counts) {
  static constexpr decltype(&tile<1, P, S>) kTiles[] = {tile<R + 1, P, S>...};
  const long run = c.panels / P, panel = c.inputs * kLineBytes<S>;
  const long tiles = (c.rows + kMostRows - 1) / kMostRows;
  for (long i = 0; i < run; ++i)
    for (long t = 0; t < tiles; ++t) {
      const long from = c.rows * t / tiles, to = c.rows * (t + 1) / tiles;
      kTiles[to - from - 1](c.x + from * c.inputs, c.inputs, c.weight + i * panel, run,
                            c.y + from * c.stride + i * kPanel, c.stride);
    }
  if constexpr (P > 1) {
    const long done = P * run;
    panels<1, S>({c.x, c.rows, c.inputs, c.weight + done * panel, c.panels - done, c.y + done * kPanel, c.stride},
                 counts);
  }
}

}  // namespace

void multiply_wide(const Product& c, int storage) {
  const long block = std::max(3L, kBlockFloats / c.inputs / kMostRows) * kMostRows;
  const long blocks = (c.rows + block - 1) / block;
  for (long b = 0; b < blocks; ++b) {
    const long first = c.rows * b / blocks, rows = c.rows * (b + 1) / blocks - first;
    const Product part = {c.x + first * c.inputs, rows, c.inputs, c.weight, c.panels, c.y + first * c.stride, c.stride};
    constexpr std::make_integer_sequence<int, kMostRows> kCounts;
    if (storage == kBFloat16) panels<kPanels, kBFloat16>(part, kCounts);
    else if (storage == kFloat16) panels<kPanels, kFloat16>(part, kCounts);
    else panels<kPanels, kFloat32>(part, kCounts);
  }
}
#endif
