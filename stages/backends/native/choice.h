// Samples and ranks tokens. It follows the rule in ../torch/sampler.py, but avoids that code's float64 passes over the
// whole vocabulary.

// Calls `visit(token)` in order for the tokens of each stretch that has a logit of at least `least()`. Few have one.
template <class Least, class Visit>
inline void scan(const float* logits, int size, Least least, Visit visit) {
  constexpr int kStretch = 8 * kLanes;
  for (int start = 0; start < size; start += kStretch) {
    const int stop = std::min(size, start + kStretch);
    if (largest_of(logits + start, stop - start) < least()) continue;
    for (int token = start; token < stop; ++token) visit(token);
  }
}

inline double whole_mass(const float* logits, int size, float top, double temperature) {
  const float scale = std::min(1 / temperature, 1e30);
  double mass = 0;
  int i = 0;
  for (; i + 8 * kLanes <= size; i += 8 * kLanes) {
    Vec sum = {};
    for (int v = 0; v < 8; ++v) sum += exponential((load(logits + i + v * kLanes) - top) * scale);
    mass += total(sum);
  }
  for (; i < size; ++i) mass += std::exp((logits[i] - top) * scale);
  return mass;
}

// Returns the smallest logit that top-k and top-p keep. It sorts only the logits near the top, and widens that range
// until it holds enough of them.
inline float cut(const float* logits, int size, const SamplingRow& c, float top) {
  static thread_local std::vector<float> best;
  const auto mass_of = [&](float logit) { return std::exp(((double)logit - top) / c.temperature); };
  const bool by_count = c.top_k && c.top_k < size;
  double whole = by_count ? 0 : whole_mass(logits, size, top, c.temperature);
  for (float reach = 6;; reach *= 1.5f) {
    const float least = reach < 200 ? top - reach : -INFINITY;
    best.clear();
    scan(logits, size, [&] { return least; }, [&](int token) {
      if (logits[token] >= least) best.push_back(logits[token]);
    });
    double found = 0;
    if (!by_count)
      for (float logit : best) found += mass_of(logit);
    if (least == -INFINITY || (by_count ? (int)best.size() >= c.top_k : found >= c.top_p * whole)) break;
  }
  if (best.empty()) return top;  // Every logit is NaN.
  const auto end = best.begin() + std::min<long>(by_count ? c.top_k : size, best.size());
  std::nth_element(best.begin(), end - 1, best.end(), std::greater<float>());
  std::sort(best.begin(), end, std::greater<float>());
  if (by_count)
    for (auto logit = best.begin(); logit != end; ++logit) whole += mass_of(*logit);
  auto last = best.begin();
  for (double mass = mass_of(*last); last + 1 != end && mass < c.top_p * whole;) mass += mass_of(*++last);
  return *last;
}

// One row's scores: its logits after the temperature, plus Gumbel noise.
struct Perturbed {
  const float* logits;
  const SamplingRow& c;
  const int64_t* tokens;  // the token of each column, or null if that is its index
  float top;
  double least;  // the smallest logit that the filters keep

  Perturbed(const float* logits, int size, const SamplingRow& c, const int64_t* tokens, float top)
      : logits(logits), c(c), tokens(tokens), top(top), least(top + c.temperature * std::log(c.min_p)) {
    if ((c.top_k && c.top_k < size) || c.top_p < 1) least = std::max<double>(least, cut(logits, size, c, top));
  }

  uint64_t bits(int column) const {
    uint64_t x = c.key + (uint64_t)(tokens ? tokens[column] : column) * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    return (x ^ x >> 27) * 0x94D049BB133111EB ^ 1ull << 63;
  }

  double score(int column) const {
    const double uniform = ((bits(column) >> 12) + 0.5) * 0x1p-52;
    return ((double)logits[column] - top) / c.temperature - std::log(-std::log(uniform));
  }

  // Calls `visit(column, score)` for the columns that the filters keep, except some whose score is below `bar`.
  template <class Visit>
  void above(int size, const double& bar, Visit visit) const {
    scan(logits, size, [&] { return least; }, [&](int column) {
      if (logits[column] < least) return;
      // The Gumbel noise is below -log(1 - u), which is at most ln(2) x (the leading one bits of u + 1). This cheap
      // bound rules out nearly every token without computing its logarithms.
      const double most_noise = 0.6932 * (__builtin_clzll(~bits(column) | 1) + 1);
      if (!(logits[column] - top < (bar - most_noise) * c.temperature)) visit(column, score(column));
    });
  }
};

inline int first_at(const float* logits, int size, float top) {
  int found = size;
  scan(logits, size, [&] { return found < size ? INFINITY : top; }, [&](int token) {
    if (logits[token] == top) found = std::min(found, token);
  });
  return found % size;
}

// Fills `best` with the tokens of the largest logits, largest first. Returns the row's logsumexp.
inline float likeliest_of(const float* logits, int size, int count, int64_t* best) {
  int kept = 0;
  if (count)
    scan(logits, size, [&] { return kept < count ? -INFINITY : logits[best[count - 1]]; }, [&](int token) {
      if (kept == count && !(logits[token] > logits[best[count - 1]])) return;
      int place = kept < count ? kept++ : count - 1;
      for (; place && logits[best[place - 1]] < logits[token]; --place) best[place] = best[place - 1];
      best[place] = token;
    });
  const float top = count ? logits[best[0]] : largest_of(logits, size);
  return top + std::log(whole_mass(logits, size, top, 1));
}

void likeliest(const ChoiceCall& c, int64_t* best, float* totals) {
  for (long row = 0; row < c.rows; ++row)
    totals[row] = likeliest_of(c.logits + row * c.size, c.size, c.count, best + row * c.count);
}

void choose(const ChoiceCall& c, int64_t* chosen) {
  for (long row = 0; row < c.rows; ++row) {
    const float *logits = c.logits + row * c.size, top = largest_of(logits, c.size);
    chosen[row] = first_at(logits, c.size, top);
    if (!c.settings || c.settings[row].temperature == 0) continue;
    const Perturbed scores(logits, c.size, c.settings[row], nullptr, top);
    double best = scores.score(chosen[row]);
    scores.above(c.size, best, [&](int token, double score) {
      if (score > best) best = score, chosen[row] = token;
    });
  }
}

// A score this far below the best one is left out of the softmax's sum. It only weighs guesses, and never a text.
constexpr double kNegligible = 12;

void rank(const ChoiceCall& c, const int64_t* tokens, double* results) {
  std::vector<int64_t> best(c.count);
  for (long row = 0; row < c.rows; ++row) {
    const float* logits = c.logits + row * c.size;
    double *listed = results + row * c.count, *scores = listed + (long)c.rows * c.count, whole = 0;
    if (c.settings[row].temperature == 0) {
      whole = likeliest_of(logits, c.size, c.count, best.data());
      for (int i = 0; i < c.count; ++i) scores[i] = logits[best[i]];
    } else {
      const float top = largest_of(logits, c.size);
      const Perturbed perturbed(logits, c.size, c.settings[row], tokens, top);
      const double base = perturbed.score(first_at(logits, c.size, top));
      double bar = -INFINITY;
      std::fill_n(scores, c.count, -INFINITY);
      perturbed.above(c.size, bar, [&](int column, double score) {
        whole += std::exp(score - base);
        int place = c.count - 1;
        if (!(score > scores[place])) return;
        for (; place && scores[place - 1] < score; --place) scores[place] = scores[place - 1], best[place] = best[place - 1];
        scores[place] = score, best[place] = column;
        bar = std::min(scores[c.count - 1], std::max(base, scores[0]) - kNegligible);
      });
      whole = base + std::log(whole);
    }
    for (int i = 0; i < c.count; ++i) listed[i] = tokens[best[i]], scores[i] = std::exp(scores[i] - whole);
  }
}
