// Products with packed weights. The inputs are cut into runs that share a scale. A run is one chain of multiply-adds of
// codes, which starts from -zero x the sum of its inputs, and the output is one chain over the scaled runs. So here too,
// tiles and threads never change a result.
//
// An integer code is not shifted out of its word, which saves an instruction: its input is divided by a power of two.

constexpr int kLongestRun = 128;  // Unsigned codes make a chain drift from its result, which costs precision.

template <int S>
constexpr int kCodeBits = S == kInt8 || S == kFp8 ? 8 : 4;
template <int S>
constexpr bool kIsInteger = S == kInt8 || S == kInt4;

// The top code is shifted down after all, because the conversion takes its highest bit for a sign.
template <int S>
constexpr int place(int j) { return kIsInteger<S> && kCodeBits<S> * (j + 1) < 32 ? kCodeBits<S> * j : 0; }

inline Vec to_floats(Bits x) {
  typedef int32_t Signed __attribute__((vector_size(4 * kLanes)));
  return __builtin_convertvector((Signed)x, Vec);
}

// Returns the value of code j in each of these words. An integer's is multiplied by 2 ^ place<S>(j).
template <int S>
__attribute__((always_inline)) inline Vec decode(Bits words, int j) {
  constexpr int kBits = kCodeBits<S>;
  if constexpr (kIsInteger<S>)
    return to_floats(kBits * j == place<S>(j) ? words & ((1u << kBits) - 1) << kBits * j : words >> kBits * j);
#if defined(LOOK_UP)
  if constexpr (S == kFp4)
    return LOOK_UP((Vec{0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6}), words >> 4 * j);
#elif defined(LOOK_UP_SIZE)
  if constexpr (S == kFp4)
    return (Vec)((Bits)LOOK_UP_SIZE((Vec{0, .5, 1, 1.5, 2, 3, 4, 6}), words >> 4 * j) | (words << (28 - 4 * j) & 0x80000000));
#endif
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

inline long run_length(const LinearCall& c) { return std::min(c.group, kLongestRun); }
inline long arranged_size(const LinearCall& c) { return c.inputs + (c.inputs + run_length(c) - 1) / run_length(c); }

// Writes a tile's rows of x in the order in which it reads them, which takes `arranged_size` floats a row. Each run has
// each row's sum, and then [length / 8][rows][8] inputs, which are divided by 2 ^ their code's place.
template <int S>
void arrange(const LinearCall& c, const float* x, long rows, float* to) {
  typedef float Eight __attribute__((vector_size(32), aligned(4)));  // The order of a sum must not follow from kLanes.
  Eight factors;
  for (int j = 0; j < 8; ++j) factors[j] = 1.0f / (1 << place<S>(j % (32 / kCodeBits<S>)));
  for (long start = 0; start < c.inputs; start += run_length(c)) {
    const long length = std::min(run_length(c), c.inputs - start);
    for (long r = 0; r < rows; ++r) {
      Eight sums = {};
      for (long k = 0; k < length; k += 8) {
        const Eight inputs = *(const Eight*)(x + r * c.inputs + start + k);
        sums += inputs;
        *(Eight*)(to + rows + k * rows + r * 8) = inputs * factors;
      }
      to[r] = ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
    }
    to += rows * (1 + length);
  }
}

// A few rows wait for memory, and a core reads fastest from several distant addresses. More rows need the registers.
constexpr int kMostPackedRows = kLanes == 16 ? 8 : 6;
constexpr int panels_for(int rows) { return kLanes == 16 ? (rows <= 2 ? 4 : 2) : kLanes == 8 && rows <= 2 ? 4 / rows : 1; }

// Multiplies R arranged rows by the panels at `panel`, `panel + gap` and so on.
template <int R, int S>
void packed_tile(const LinearCall& c, const float* x, long panel, long gap, float* y, long stride) {
  constexpr int P = panels_for(R), V = P * kVecs, kPerWord = 32 / kCodeBits<S>;
  const long inputs = c.inputs, words = inputs / kPerWord, groups = (inputs + c.group - 1) / c.group;
  const long length = run_length(c), group_bits = __builtin_ctz(c.group), apart = gap * words * kPanel;
  const uint32_t* line = (const uint32_t*)c.weight + panel * words * kPanel;
  Vec outputs[R][V] = {};
  for (long start = 0; start < inputs; start += length) {
    const long group = (panel * groups + (start >> group_bits)) * kPanel;
    auto scale_at = [&](int i) { return group + i / kVecs * gap * groups * kPanel + i % kVecs * kLanes; };
    Vec sums[R][V] = {};
    if constexpr (kIsInteger<S>)
#pragma GCC unroll 8
      for (int i = 0; i < V; ++i) {
        const Vec zero = c.zeros ? -to_floats(extend(c.zeros + scale_at(i))) : splat(-(1 << (kCodeBits<S> - 1)));
#pragma GCC unroll 8
        for (int r = 0; r < R; ++r) sums[r][i] = zero * x[r];
      }
    x += R;
    for (const float* end = x + R * std::min(length, inputs - start); x < end; x += R * 8, line += 8 / kPerWord * kPanel)
#pragma GCC unroll 8
      for (int k = 0; k < 8; ++k) {
        asm volatile("" : "+r"(line));  // The words are read again for each code. Keeping them would spill the sums.
#pragma GCC unroll 8
        for (int p = 0; p < P; ++p) {
          const uint32_t* own = line + p * apart + k / kPerWord * kPanel;
          if (k % kPerWord == 0) __builtin_prefetch((const char*)own + kAheadBytes);
          Vec codes[kVecs];
#pragma GCC unroll 8
          for (int v = 0; v < kVecs; ++v) codes[v] = decode<S>((Bits)load(own + v * kLanes), k % kPerWord);
#pragma GCC unroll 8
          for (int r = 0; r < R; ++r)
#pragma GCC unroll 8
            for (int v = 0; v < kVecs; ++v)
              sums[r][p * kVecs + v] = multiply_add(splat(x[r * 8 + k]), codes[v], sums[r][p * kVecs + v]);
        }
      }
#pragma GCC unroll 8
    for (int i = 0; i < V; ++i) {
      if (i % kVecs == 0)
        __builtin_prefetch((const char*)c.scales + (scale_at(i) + 8 * kPanel) * (c.scale_storage == kFloat32 ? 4 : 2));
      const Vec scale = read_scales(c, scale_at(i));
#pragma GCC unroll 8
      for (int r = 0; r < R; ++r) outputs[r][i] = multiply_add(sums[r][i], scale, outputs[r][i]);
    }
  }
  for (int r = 0; r < R; ++r)
    for (int i = 0; i < V; ++i) store(outputs[r][i], y + r * stride + i / kVecs * gap * kPanel + i % kVecs * kLanes);
}

template <int S, int... R>
void multiply_packed(const PackedProduct& c, std::integer_sequence<int, R...>) {
  static constexpr decltype(&packed_tile<1, S>) kTiles[] = {packed_tile<R + 1, S>...};
  static thread_local std::vector<float> scratch;
  const long rows = c.map.rows, inputs = c.map.inputs, size = arranged_size(c.map);
  // Tiles are about equally tall, so all of them take the same number of panels.
  const long tiles = (rows + kMostPackedRows - 1) / kMostPackedRows, together = panels_for(rows / tiles);
  const long block = std::min(tiles, std::max(3L, kBlockFloats / inputs / kMostPackedRows));  // in tiles
  const long gap = c.panels / together, tile_size = kMostPackedRows * size;
  float* arranged = at_least(scratch, block * tile_size);
  auto top = [&](long tile) { return rows * tile / tiles; };
  for (long first = 0; first < tiles; first += block) {
    const long last = std::min(tiles, first + block);
    for (long t = first; t < last; ++t)
      arrange<S>(c.map, c.x + top(t) * inputs, top(t + 1) - top(t), arranged + (t - first) * tile_size);
    auto compute = [&](long panel, long step) {
      for (long t = first; t < last; ++t)
        kTiles[top(t + 1) - top(t) - 1](c.map, arranged + (t - first) * tile_size, c.first + panel, step,
                                        c.y + top(t) * c.stride + panel * kPanel, c.stride);
    };
    // Left-over panels are computed with their neighbours once more or, if there are too few, each by itself.
    for (long panel = 0; panel < (gap ? gap : c.panels); ++panel) compute(panel, gap);
    if (gap && c.panels % together) compute(c.panels - together, 1);
  }
}

void multiply_packed(const PackedProduct& c) {
  constexpr std::make_integer_sequence<int, kMostPackedRows> kCounts;
  if (c.map.storage == kInt8) multiply_packed<kInt8>(c, kCounts);
  else if (c.map.storage == kInt4) multiply_packed<kInt4>(c, kCounts);
  else if (c.map.storage == kFp8) multiply_packed<kFp8>(c, kCounts);
  else multiply_packed<kFp4>(c, kCounts);
}
