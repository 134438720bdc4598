// y = residual + gate(norm(x) W^T + bias), each part optional.

constexpr int kBlockFloats = 64 * 1024;  // x is processed in blocks of about this many floats, which fit the L2 cache.
constexpr int kAheadBytes = 1024;

// The product for a few rows. It is bound by memory bandwidth, and a core reads fastest from several distant addresses
// at once, so P panels that lie far apart are read together.
template <int R, int P, class T>
void stream_panels(const float* x, int inputs, const T* w, int count, float* y, long stride) {
  const long panel = (long)inputs * kPanel;
  const int run = count / P;
  for (int i = 0; i < run; ++i) {
    Tile<R, P, T> tile;
    const T* line = w + i * panel;
    for (int k = 0; k < inputs; ++k, line += kPanel) {
      for (int p = 0; p < P; ++p) __builtin_prefetch((const char*)(line + p * run * panel) + kAheadBytes);
      tile.add(x + k, inputs, line, run * panel);
    }
    tile.finish(y + i * kPanel, stride, run * kPanel);
  }
  if constexpr (P > 1)
    stream_panels<R, 1>(x, inputs, w + P * run * panel, count - P * run, y + P * run * kPanel, stride);
}

// The product for more rows, which is bound by arithmetic. Each tile of rows prefetches its share of the next panel.
template <int R, class T>
void one_panel(const float* x, int inputs, const T* w, float* y, long stride, const char* ahead, int step) {
  Tile<R, 1, T> tile;
  for (int k = 0; k < inputs; ++k, ahead += step) {
    __builtin_prefetch(ahead, 0, 2);
    tile.add(x + k, inputs, w + k * kPanel, 0);
  }
  tile.finish(y, stride, 0);
}

template <class T>
void multiply(const float* x, int rows, int inputs, const T* w, int count, float* y, long stride) {
  if (rows == 1) return stream_panels<1, 4>(x, inputs, w, count, y, stride);
  if (rows == 2) return stream_panels<2, 2>(x, inputs, w, count, y, stride);
  if (rows == 3) return stream_panels<3, 2>(x, inputs, w, count, y, stride);
  const long panel = (long)inputs * kPanel;
  const int block = std::max(4, kBlockFloats / inputs / kMostRows) * kMostRows;
  const int blocks = (rows + block - 1) / block;
  for (int b = 0; b < blocks; ++b) {
    const int first = (long)rows * b / blocks, size = (long)rows * (b + 1) / blocks - first;
    const int tiles = (size + kMostRows - 1) / kMostRows;
    const int step = (kPanel * sizeof(T) + tiles - 1) / tiles;
    for (int i = 0; i < count; ++i)
      for (int t = 0; t < tiles; ++t) {
        const long from = first + size * t / tiles, to = first + size * (t + 1) / tiles;
        const char* ahead = (const char*)(w + (i + 1) * panel) + (long)t * step * inputs;
        FOR_ROWS(to - from, one_panel, x + from * inputs, inputs, w + i * panel,
                 y + from * stride + i * kPanel, stride, ahead, step);
      }
  }
}

inline void finish_row(const LinearCall& c, float* sums, long row) {
  const int width = c.gated ? c.outputs / 2 : c.outputs;
  if (c.bias)
    for (int i = 0; i < c.outputs; ++i) sums[i] += c.bias[i];
  float* y = c.y + row * width;
  if (c.gated) {
    for (int i = 0; i < width; i += kLanes) {
      const Vec gate = load(sums + i);
      const Vec result = gate / (1.0f + exponential(-gate)) * load(sums + width + i);
      if (i + kLanes <= width) store(result, y + i);
      else std::memcpy(y + i, &result, (width - i) * sizeof(float));
    }
  } else if (y != sums) {
    std::memcpy(y, sums, width * sizeof(float));
  }
  if (c.residual)
    for (int i = 0; i < width; ++i) y[i] += c.residual[row * width + i];
}

template <class T>
void linear_on(const LinearCall& c, const T* weight) {
  static thread_local std::vector<float> normed_scratch, sums_scratch;
  const long stride = round_up(c.outputs, kPanel), panels = stride / kPanel;
  float* normed = c.norm ? at_least(normed_scratch, (long)c.rows * c.inputs) : nullptr;
  const bool in_place = !c.gated && stride == c.outputs;
  float* sums = in_place ? c.y : at_least(sums_scratch, c.rows * stride + kLanes);
  if (normed)
    for (long r = 0; r < c.rows; ++r)
      normalise(c.x + r * c.inputs, c.norm, c.eps, c.inputs, normed + r * c.inputs);
  const int parts = panels * c.inputs * c.rows < 2048 ? 1 : c.threads;
#pragma omp parallel for num_threads(c.threads) if (parts > 1)
  for (int part = 0; part < parts; ++part) {
    const long first = panels * part / parts, count = panels * (part + 1) / parts - first;
    const float* x = normed ? normed : c.x;
    const T* w = weight + first * c.inputs * kPanel;
    float* y = sums + first * kPanel;
#if defined(WIDE_PRODUCTS)
    if (c.rows > 1 && multiply_wide({x, c.rows, c.inputs, (const char*)w, count, y, stride}, c.storage)) continue;
#endif
    multiply(x, c.rows, c.inputs, w, count, y, stride);
  }
#pragma omp parallel for num_threads(c.threads) if (parts > 1 && c.rows >= 8)
  for (long r = 0; r < c.rows; ++r) finish_row(c, sums + r * stride, r);
}

void linear(const LinearCall& c) {
  if (c.storage == kBFloat16) linear_on(c, (const BFloat16*)c.weight);
  else if (c.storage == kFloat16) linear_on(c, (const Half*)c.weight);
  else linear_on(c, (const float*)c.weight);
}
