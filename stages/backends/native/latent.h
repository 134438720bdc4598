// Attention with one KV head, whose values are the last dimensions of its keys.
//
// All heads read each key. So the keys are gathered into panels of float32, in the order of their positions, and the
// linear kernel does the rest. A result therefore does not depend on the slots in which the keys lie.

inline float widened(float x) { return x; }
template <class T>
inline float widened(T x) {
  static const std::vector<float> kValues = [] {
    std::vector<float> values(1 << 8 * sizeof(T));
    for (size_t first = 0; first < values.size(); first += kPanel) {
      T line[kPanel];
      Vec vectors[kVecs];
      for (int i = 0; i < kPanel; ++i) line[i].bits = first + i;
      for (int v = 0; v < kVecs; ++v) vectors[v] = read(line, v);
      write(vectors, &values[first], line);
    }
    return values;
  }();
  return kValues[x.bits];
}

// Lists the slots that row r reads.
inline void find_slots(const AttentionCall& c, long r, std::vector<int32_t>& slots) {
  static thread_local std::vector<Run> runs;
  find_runs(c, c.layout[r], runs);
  slots.clear();
  for (const Run& run : runs)
    for (int i = 0; i < run.count; ++i) slots.push_back(run.block * kPanel + run.first + i);
}

// Writes q . k for `heads` queries and the 16 keys from number `first` on. The last key stands in for those past it.
template <class T>
void score_panel(const AttentionCall& c, const T* keys, const std::vector<int32_t>& slots, long first, const float* q,
                 int heads, float* scores, long stride) {
  static thread_local std::vector<float> scratch;
  float* panel = at_least(scratch, c.head_dim * kPanel);
  for (int lane = 0; lane < kPanel; ++lane) {
    const T* key = keys + (long)slots[std::min<long>(first + lane, slots.size() - 1)] * c.head_dim;
    for (int d = 0; d < c.head_dim; ++d) panel[d * kPanel + lane] = widened(key[d]);
  }
  multiply(q, heads, c.head_dim, panel, 1, scores, stride);
}

template <class T>
void attend_latent(const AttentionCall& c, const T* keys, const std::vector<int32_t>& slots, long r, int head, int heads) {
  static thread_local std::vector<float> scratch;
  const long length = slots.size(), padded = round_up(length, kPanel);
  float* scores = at_least(scratch, (heads + kPanel) * padded + heads * (kPanel + 1));
  float *panel = scores + heads * padded, *part = panel + kPanel * padded, *sums = part + heads * kPanel;
  const float* q = c.qkv + (r * (c.heads + 1) + head) * c.head_dim;
  for (long first = 0; first < length; first += kPanel) score_panel(c, keys, slots, first, q, heads, scores + first, padded);
  for (int h = 0; h < heads; ++h) {
    sums[h] = exponentiate(scores + h * padded, length, score_scale(c, c.layout[r]), nullptr) / cache_scale(c, 0);
    std::fill(scores + h * padded + length, scores + (h + 1) * padded, 0.0f);
  }
  std::fill(panel, panel + kPanel * padded, 0.0f);
  for (int d = 0; d < c.value_dim; d += kPanel) {
    const int width = std::min(kPanel, c.value_dim - d);
    for (long i = 0; i < length; ++i) {
      const T* value = keys + (slots[i] + 1L) * c.head_dim - c.value_dim + d;
      for (int j = 0; j < width; ++j) panel[i * kPanel + j] = widened(value[j]);
    }
    multiply(scores, heads, padded, panel, 1, part, kPanel);
    for (int h = 0; h < heads; ++h)
      for (int j = 0; j < width; ++j) c.y[(r * c.heads + head + h) * c.value_dim + d + j] = part[h * kPanel + j] / sums[h];
  }
}

template <class T>
void latent_on(const AttentionCall& c, T* keys) {
  const int size = c.head_dim;
#pragma omp parallel for num_threads(c.threads) if (c.threads > 1 && c.rows >= 8)
  for (long r = 0; r < c.rows; ++r) {
    float* qk = c.qkv + r * (c.heads + 1) * size;
    rotate(c, c.layout[r], qk);
    for (int d = 0; d < size; ++d) {
      const float key = qk[c.heads * size + d] / cache_scale(c, 0);
      narrow(std::fabs(key) < kOverflow<T> ? key : NAN, keys + (long)c.layout[r].slot * size + d);
    }
  }
  const int shares = std::clamp(c.threads / c.rows, 1, c.heads);  // of a row's heads
#pragma omp parallel for num_threads(c.threads) schedule(static, 1) if (c.threads > 1)
  for (long task = 0; task < (long)c.rows * shares; ++task) {
    static thread_local std::vector<int32_t> slots;
    const long r = task / shares, from = c.heads * (task % shares) / shares, to = c.heads * (task % shares + 1) / shares;
    find_slots(c, r, slots);
    attend_latent(c, keys, slots, r, from, to - from);
  }
}

void latent(const AttentionCall& c) {
  if (c.storage == kBFloat16) latent_on(c, (BFloat16*)c.keys);
  else if (c.storage == kFloat16) latent_on(c, (Half*)c.keys);
  else if (c.storage == kFp8) latent_on(c, (Fp8*)c.keys);
  else latent_on(c, (float*)c.keys);
}
