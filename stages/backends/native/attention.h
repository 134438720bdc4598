// Paged attention: applies RoPE to q and k, writes k and v to their KV cache slots, and attends in order of position.

// Consecutive positions that are stored in consecutive slots of one KV cache block.
struct Run {
  long block;
  int first, count;
};

inline void find_runs(const AttentionCall& c, const Row& row, std::vector<Run>& runs) {
  const int tail_from = row.horizon + 1 - row.tail_length;
  int position = c.window ? std::max(0, row.horizon + 1 - c.window) : 0;
  runs.clear();
  while (position < tail_from) {
    const int first = position % kPanel, count = std::min(kPanel - first, tail_from - position);
    runs.push_back({c.tables[row.table_start + position / kPanel], first, count});
    position += count;
  }
  for (; position <= row.horizon; ++position) {
    const int slot = c.tails[row.tail_start + position - tail_from];
    Run* last = runs.empty() ? nullptr : &runs.back();
    if (last && last->block == slot / kPanel && last->first + last->count == slot % kPanel) ++last->count;
    else runs.push_back({slot / kPanel, slot % kPanel, 1});
  }
}

inline Vec read(const Fp8* line, int v) {
  const Bits codes = extend(&line->bits + v * kLanes);
  return (Vec)((Bits)decode<kFp8>(codes, 0) | (Bits)((codes & 0x7f) == 0x7f));
}

// Rounds to the nearest e4m3, or to its largest.
inline void narrow(float x, Fp8* to) {
  const float size = std::min(std::fabs(x), 448.0f);
  const int exponent = size >= 0x1p-6f ? std::ilogb(size) : -6;
  const int code = std::isnan(x) ? 0x7f : (exponent + 6) * 8 + (int)std::nearbyint(std::ldexp(size, 3 - exponent));
  to->bits = (std::signbit(x) ? 0x80 : 0) | code;
}

// The least size that rounds to infinity in T.
template <class T>
constexpr float kOverflow = std::is_same_v<T, Half> ? 65520.0f : std::is_same_v<T, BFloat16> ? 0x1.ffp127f : INFINITY;

inline float cache_scale(const AttentionCall& c, int plane) { return c.cache_scales ? c.cache_scales[plane] : 1; }

inline float score_scale(const AttentionCall& c, const Row& row) {
  const float growth = c.growth ? 1 + c.growth * std::log1p((float)(row.position / c.period)) : 1;
  return c.score_scale * cache_scale(c, 0) * growth / std::sqrt((float)c.head_dim);
}

// Applies any norms and RoPE to one row's queries and keys, in place.
inline void rotate(const AttentionCall& c, const Row& row, float* qkv) {
  const int size = c.head_dim, rotated_heads = c.heads + c.kv_heads;
  if (c.q_norm)
    for (int h = 0; h < rotated_heads; ++h)
      normalise(qkv + h * size, h < c.heads ? c.q_norm : c.k_norm, c.eps, size, qkv + h * size);
  for (int j = 0; j < c.pairs; ++j) {
    const float angle = row.position * c.frequencies[j];
    const float cos = std::cos(angle) * c.rotary_scale, sin = std::sin(angle) * c.rotary_scale;
    for (int h = 0; h < rotated_heads; ++h) {
      float &a = qkv[h * size + j], &b = qkv[h * size + j + c.pairs];
      const float turned = a * cos - b * sin;
      b = b * cos + a * sin;
      a = turned;
    }
  }
}

// Where a key or a value does not fit in T, the key becomes NaN. An infinite key could give a score of -inf, which would
// drop its position without an error.
template <class T>
void rotate_and_store(const AttentionCall& c, long r, T* keys, T* values) {
  const int size = c.head_dim, padded = round_up(size, kPanel), rotated_heads = c.heads + c.kv_heads;
  const Row& row = c.layout[r];
  float* qkv = c.qkv + r * (rotated_heads + c.kv_heads) * size;
  rotate(c, row, qkv);
  const int lane = row.slot % kPanel;
  for (int g = 0; g < c.kv_heads; ++g) {
    const long page = (long)(row.slot / kPanel) * c.kv_heads + g;
    for (int d = 0; d < size; ++d) {
      float key = qkv[(c.heads + g) * size + d], value = qkv[(rotated_heads + g) * size + d];
      if (c.cache_scales) key /= c.cache_scales[0], value /= c.cache_scales[1];
      const bool fits = std::fabs(key) < kOverflow<T> && std::fabs(value) < kOverflow<T>;
      narrow(fits ? key : NAN, keys + (page * size + d) * kPanel + lane);
      narrow(value, values + (page * kPanel + lane) * padded + d);
    }
  }
}

// Turns `length` scores into unnormalised softmax weights, in place, and returns their sum. `scores` must have room for
// `length` rounded up to kLanes. A `sink` adds to the sum only.
inline float exponentiate(float* scores, int length, float scale, const float* sink) {
  std::fill(scores + length, scores + round_up(length, kLanes), -INFINITY);
  const float top = largest_of(scores, round_up(length, kLanes));
  Vec sum = {};
  for (int i = 0; i < length; i += kLanes) {
    const Vec exponent = (load(scores + i) - top) * scale;
    // Negligible weights become zero: subnormal products would be slow.
    const Vec weights = exponent < -60.0f ? Vec{} : exponential(exponent);
    store(weights, scores + i);
    sum += weights;
  }
  return sink ? total(sum) + std::exp(*sink - top * scale) : total(sum);
}

// Attends for R query heads of one row, from `head` on, that share a KV head. `keys` and `values` point to that head in block 0.
template <int R, class T>
void attend(const AttentionCall& c, const std::vector<Run>& runs, int head, float scale, const float* q,
            const T* keys, const T* values, float* y) {
  static thread_local std::vector<float> scratch;
  constexpr int P = R <= 3 ? 2 : 1;
  const int size = c.head_dim, padded = round_up(size, kPanel), count = runs.size();
  const long key_block = (long)c.kv_heads * size * kPanel, value_block = (long)c.kv_heads * padded * kPanel;
  const long stride = (count + 1) * kPanel;
  float* scores = at_least(scratch, R * stride);
  float part[R][P * kPanel];

  int length = 0;
  for (int i = 0; i < count; i += P) {
    const int taken = std::min(P, count - i);
    const T* page = keys + runs[i].block * key_block;
    const long gap = (runs[i + taken - 1].block - runs[i].block) * key_block;
    const T* ahead[P];
    for (int p = 0; p < P; ++p) ahead[p] = keys + runs[std::min(i + P + p, count - 1)].block * key_block;
    Tile<R, P, T> tile;
    for (int d = 0; d < size; ++d) {
      for (int p = 0; p < P; ++p) __builtin_prefetch(ahead[p] + d * kPanel);
      tile.add(q + d, size, page + d * kPanel, gap);
    }
    tile.finish(part[0], P * kPanel, kPanel);
    for (int p = 0; p < taken; ++p) {
      const Run& run = runs[i + p];
      for (int r = 0; r < R; ++r) {
        float *to = scores + r * stride + length, *from = part[r] + p * kPanel + run.first;
        if (run.count == kPanel) std::memcpy(to, from, kPanel * sizeof(float));
        else std::memcpy(to, from, run.count * sizeof(float));
      }
      length += run.count;
    }
  }

  float sums[R];
  for (int r = 0; r < R; ++r)
    sums[r] = exponentiate(scores + r * stride, length, scale, c.sinks ? c.sinks + head + r : nullptr) / cache_scale(c, 1);

  for (int d = 0; d < size; d += P * kPanel) {
    const long gap = d + kPanel < padded ? kPanel : 0;
    const float* weight = scores;
    Tile<R, P, T> tile;
    for (int i = 0; i < count; ++i) {
      const T* line = values + runs[i].block * value_block + runs[i].first * padded + d;
      const T* ahead = values + runs[std::min(i + 2, count - 1)].block * value_block + d;
      for (int n = 0; n < runs[i].count; ++n) {
        __builtin_prefetch(ahead + n * padded);
        tile.add(weight++, stride, line + n * padded, gap);
      }
    }
    tile.finish(part[0], P * kPanel, kPanel);
    for (int r = 0; r < R; ++r)
      for (int i = 0; i < std::min(P * kPanel, size - d); ++i) y[r * size + d + i] = part[r][i] / sums[r];
  }
}

template <class T>
void attention_on(const AttentionCall& c, T* keys, T* values) {
#pragma omp parallel for num_threads(c.threads) if (c.threads > 1 && c.rows >= 8)
  for (long r = 0; r < c.rows; ++r) rotate_and_store(c, r, keys, values);

  const int size = c.head_dim, group = c.heads / c.kv_heads;
  const int tiles = (group + kMostRows - 1) / kMostRows;
#pragma omp parallel for num_threads(c.threads) schedule(static, 1) if (c.threads > 1)
  for (long task = 0; task < (long)c.rows * c.kv_heads; ++task) {
    static thread_local std::vector<Run> runs;
    const long g = task / c.rows, r = task % c.rows;
    find_runs(c, c.layout[r], runs);
    for (int t = 0; t < tiles; ++t) {
      const int from = group * t / tiles, to = group * (t + 1) / tiles, head = g * group + from;
      FOR_ROWS(to - from, attend, c, runs, head, score_scale(c, c.layout[r]),
               c.qkv + (r * (c.heads + 2 * c.kv_heads) + head) * size, keys + g * size * kPanel,
               values + g * round_up(size, kPanel) * kPanel, c.y + (r * c.heads + head) * size);
    }
  }
}

void attention(const AttentionCall& c) {
  if (c.storage == kBFloat16) attention_on(c, (BFloat16*)c.keys, (BFloat16*)c.values);
  else if (c.storage == kFloat16) attention_on(c, (Half*)c.keys, (Half*)c.values);
  else if (c.storage == kFp8) attention_on(c, (Fp8*)c.keys, (Fp8*)c.values);
  else attention_on(c, (float*)c.keys, (float*)c.values);
}
