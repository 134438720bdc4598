// Products with packed weights. Each weight is unpacked in a register, and then joins its output's one chain of
// multiply-adds, as in tile.h. So here too, tiles and threads never change a result.

template <int S>
constexpr int kCodeBits = S == kInt8 || S == kFp8 ? 8 : 4;
template <int S>
constexpr bool kIsInteger = S == kInt8 || S == kInt4;

inline Vec to_floats(Bits x) {
  typedef int32_t Signed __attribute__((vector_size(4 * kLanes)));
  return __builtin_convertvector((Signed)x, Vec);
}

// Returns the value of code j in each of these words.
template <int S>
__attribute__((always_inline)) inline Vec decode(Bits words, int j) {
  constexpr int kBits = kCodeBits<S>;
#if defined(LOOK_UP)
  if constexpr (S == kInt4) return LOOK_UP((Vec{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}), words >> 4 * j);
  if constexpr (S == kFp4)
    return LOOK_UP((Vec{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6}), words >> 4 * j);
#endif
  if constexpr (kIsInteger<S>) return to_floats(words >> kBits * j & ((1u << kBits) - 1));
  // The exponent and the mantissa move into a float32's fields, which is right unless the exponent is 0. Then the value
  // is 2 x that - the least normal value, and only then is this the smaller of the two. No subnormal float32 arises,
  // since those are slow.
  constexpr int kExponentBits = kBits / 2, kBias = (1 << (kExponentBits - 1)) - 1;
  const Bits top = words << (32 - kBits * (j + 1));
  const Bits fields = top >> (8 - kExponentBits) & ((1u << (kBits - 1)) - 1) << (24 + kExponentBits - kBits);
  const Vec normal = (Vec)(fields + ((127u - kBias) << 23));
  const Vec subnormal = multiply_add(normal, splat(2), splat(-2.0f / (1 << kBias)));
  return (Vec)((Bits)(subnormal < normal ? subnormal : normal) | (top & 0x80000000));
}

__attribute__((always_inline)) inline Vec read_scales(const LinearCall& c, long at) {
  if (c.scale_storage == kBFloat16) return (Vec)(extend((const uint16_t*)c.scales + at) << 16);
  return c.scale_storage == kFloat16 ? widen((const Half*)c.scales + at) : load((const float*)c.scales + at);
}

// A few rows wait for memory, and a core reads fastest from several distant addresses. More rows need the registers.
constexpr int kMostPackedRows = kLanes == 16 ? 8 : 5;
constexpr int panels_for(int rows) { return kLanes == 16 ? (rows <= 2 ? 4 : 2) : kLanes == 8 && rows == 1 ? 2 : 1; }

// Multiplies R rows by the panels at `panel`, `panel + gap` and so on.
template <int R, int S>
void packed_tile(const LinearCall& c, const float* x, long panel, long gap, float* y, long stride) {
  constexpr int P = panels_for(R), kPerWord = 32 / kCodeBits<S>;
  const long inputs = c.inputs, words = inputs / kPerWord, groups = (inputs + c.group - 1) / c.group;
  const uint32_t* line = (const uint32_t*)c.weight + panel * words * kPanel;
  Vec sums[R][P][kVecs] = {};
  for (long group = 0; group < groups; ++group) {
    Vec scales[P][kVecs], offsets[P][kVecs];
#pragma GCC unroll 8
    for (int i = 0; i < P * kVecs; ++i) {
      const int p = i / kVecs, v = i % kVecs;
      const long at = ((panel + p * gap) * groups + group) * kPanel + v * kLanes;
      if (v == 0) __builtin_prefetch((const char*)c.scales + (at + 8 * kPanel) * (c.scale_storage == kFloat32 ? 4 : 2));
      scales[p][v] = read_scales(c, at);
      if constexpr (kIsInteger<S>)
        offsets[p][v] = scales[p][v] * (c.zeros ? -to_floats(extend(c.zeros + at)) : splat(-(1 << (kCodeBits<S> - 1))));
    }
    const float* end = x + std::min<long>(c.group, inputs - group * c.group);
    for (; x < end; x += kPerWord, line += kPanel) {
#pragma GCC unroll 8
      for (int p = 0; p < P; ++p) __builtin_prefetch((const char*)(line + p * gap * words * kPanel) + kAheadBytes);
#pragma GCC unroll 8
      for (int j = 0; j < kPerWord; ++j)
#pragma GCC unroll 8
        for (int i = 0; i < P * kVecs; ++i) {
          const int p = i / kVecs, v = i % kVecs;
          const Vec value = decode<S>((Bits)load(line + p * gap * words * kPanel + v * kLanes), j);
          const Vec weight = kIsInteger<S> ? multiply_add(value, scales[p][v], offsets[p][v]) : value * scales[p][v];
#pragma GCC unroll 8
          for (int r = 0; r < R; ++r) sums[r][p][v] = multiply_add(splat(x[r * inputs + j]), weight, sums[r][p][v]);
        }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < R; ++r)
#pragma GCC unroll 8
    for (int i = 0; i < P * kVecs; ++i)
      store(sums[r][i / kVecs][i % kVecs], y + r * stride + i / kVecs * gap * kPanel + i % kVecs * kLanes);
}

template <int S, int... R>
void multiply_packed(const PackedProduct& c, std::integer_sequence<int, R...>) {
  static constexpr decltype(&packed_tile<1, S>) kTiles[] = {packed_tile<R + 1, S>...};
  const long rows = c.map.rows, inputs = c.map.inputs;
  // Tiles are about equally tall, so all of them take the same number of panels.
  const long tiles = (rows + kMostPackedRows - 1) / kMostPackedRows, together = panels_for(rows / tiles);
  const long block = std::max(3L, kBlockFloats / inputs / kMostPackedRows);  // in tiles
  const long run = c.panels / together, rest = c.panels % together;
  for (long first = 0; first < tiles; first += block)
    for (long i = 0; i < run + rest; ++i) {
      const long panel = i < run ? i : c.panels - 1 - (i - run);  // With no gap, a tile computes a left-over panel alone.
      for (long t = first; t < std::min(tiles, first + block); ++t) {
        const long from = rows * t / tiles, to = rows * (t + 1) / tiles;
        kTiles[to - from - 1](c.map, c.x + from * inputs, c.first + panel, i < run ? run : 0,
                              c.y + from * c.stride + panel * kPanel, c.stride);
      }
    }
}

void multiply_packed(const PackedProduct& c) {
  constexpr std::make_integer_sequence<int, kMostPackedRows> kCounts;
  if (c.map.storage == kInt8) multiply_packed<kInt8>(c, kCounts);
  else if (c.map.storage == kInt4) multiply_packed<kInt4>(c, kCounts);
  else if (c.map.storage == kFp8) multiply_packed<kFp8>(c, kCounts);
  else multiply_packed<kFp4>(c, kCounts);
}
