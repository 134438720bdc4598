// The one inner loop, shared by the linear layers and both halves of attention.
//
// Each output is a single chain of multiply-adds, in the order of its inputs, in its own vector lane. Tile shapes and
// threads only decide which chains run side by side, so a row's result never depends on the other rows. To keep it so,
// the build stops the compiler from fusing multiplies and adds by itself (-ffp-contract=off).

inline void narrow(float x, float* to) { *to = x; }
inline void narrow(float x, BFloat16* to) {
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  to->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Reads vector v of a panel's line (the 16 weights of one input) as float32. For bfloat16 it is fastest to widen the
// even and the odd columns into separate vectors, which `write` interleaves again.
inline Vec read(const float* line, int v) { return load(line + v * kLanes); }
inline Vec read(const Half* line, int v) { return widen(line + v * kLanes); }
inline Vec read(const BFloat16* line, int v) {
  const Bits pairs = (Bits)load(line + v / 2 * 2 * kLanes);
  return (Vec)(v % 2 ? pairs & 0xffff0000 : pairs << 16);
}

template <class T>
inline void write(const Vec* sums, float* to, const T*) {
  for (int v = 0; v < kVecs; ++v) store(sums[v], to + v * kLanes);
}
inline void write(const Vec* sums, float* to, const BFloat16*) {
  for (int v = 0; v < kVecs; v += 2) interleave(sums[v], sums[v + 1], to + v * kLanes);
}

// Running sums for R rows by P panels, held in registers.
template <int R, int P, class T>
struct Tile {
  Vec sums[R][P][kVecs] = {};

  // For each row r and panel p, adds x[r * stride] times the line of weights at w + p * gap to the sums.
  __attribute__((always_inline)) void add(const float* x, long stride, const T* w, long gap) {
#pragma GCC unroll 8
    for (int p = 0; p < P; ++p) {
      // With twelve sums, no registers are left to keep the values of x from one panel to the next. The empty asm makes
      // the compiler load them again.
      if (R * P * kVecs >= 12 && P > 1) asm volatile("" : "+r"(x));
      Vec line[kVecs];
#pragma GCC unroll 8
      for (int v = 0; v < kVecs; ++v) line[v] = read(w + p * gap, v);
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) {
        const Vec factor = splat(x[r * stride]);
#pragma GCC unroll 8
        for (int v = 0; v < kVecs; ++v) sums[r][p][v] = multiply_add(factor, line[v], sums[r][p][v]);
      }
    }
  }

  __attribute__((always_inline)) void finish(float* y, long stride, long gap) {
#pragma GCC unroll 8
    for (int r = 0; r < R; ++r)
#pragma GCC unroll 8
      for (int p = 0; p < P; ++p) {
        Vec copy[kVecs];  // taking the address of `sums` would push it out of the registers
#pragma GCC unroll 8
        for (int v = 0; v < kVecs; ++v) copy[v] = sums[r][p][v];
        write(copy, y + r * stride + p * gap, (const T*)nullptr);
      }
  }
};

constexpr int kMostRows = 6;  // 6 rows of 2 sums, 2 vectors of weights and 1 of x take 15 of AVX2's 16 registers.

// Calls NAME<rows>(...) for a number of rows that is known only at run time.
#define FOR_ROWS(rows, NAME, ...)           \
  switch (rows) {                           \
    case 1: NAME<1>(__VA_ARGS__); break;    \
    case 2: NAME<2>(__VA_ARGS__); break;    \
    case 3: NAME<3>(__VA_ARGS__); break;    \
    case 4: NAME<4>(__VA_ARGS__); break;    \
    case 5: NAME<5>(__VA_ARGS__); break;    \
    default: NAME<6>(__VA_ARGS__);          \
  }

inline int round_up(int n, int step) { return (n + step - 1) / step * step; }

inline float total(Vec v) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += v[lane];
  return sum;
}

inline float largest_of(const float* x, int size) {
  Vec largest = splat(-INFINITY);
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) largest = load(x + i) > largest ? load(x + i) : largest;
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) top = std::max(top, (float)largest[lane]);
  for (; i < size; ++i) top = std::max(top, x[i]);
  return top;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and e^r by its Taylor series to float32 precision.
inline Vec exponential(Vec x) {
  x = x < -87.0f ? splat(-87.0f) : x;
  x = x > 87.0f ? splat(87.0f) : x;
  const Vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
  const Vec shifted = multiply_add(x, splat(1.44269504f), rounder);
  const Vec n = shifted - rounder;
  const Vec r = multiply_add(n, splat(2.12194440e-4f), multiply_add(n, splat(-0.693359375f), x));
  Vec series = splat(1.0f / 5040);
  for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = multiply_add(series, r, splat(term));
  return series * (Vec)(((Bits)shifted + 127) << 23);
}

inline void normalise(const float* x, const float* weight, float eps, int size, float* to) {
  Vec squares = {};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) squares = multiply_add(load(x + i), load(x + i), squares);
  float sum = total(squares);
  for (; i < size; ++i) sum += x[i] * x[i];
  const float scale = 1 / std::sqrt(sum / size + eps);
  for (i = 0; i < size; ++i) to[i] = x[i] * scale * weight[i];
}
