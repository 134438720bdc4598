// Samples one token from one row of logits. It follows the rule in ../torch/sampler.py, but avoids that code's float64
// passes over the whole vocabulary.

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
inline float cut(const ChoiceCall& c, float top) {
  static thread_local std::vector<float> best;
  const auto mass_of = [&](float logit) { return std::exp(((double)logit - top) / c.temperature); };
  const bool by_count = c.top_k < c.size;
  double whole = by_count ? 0 : whole_mass(c.logits, c.size, top, c.temperature);
  for (float reach = 6;; reach *= 1.5f) {
    const float least = reach < 200 ? top - reach : -INFINITY;
    best.clear();
    for (int i = 0; i < c.size; ++i)
      if (c.logits[i] >= least) best.push_back(c.logits[i]);
    double found = 0;
    if (!by_count)
      for (float logit : best) found += mass_of(logit);
    if (least == -INFINITY || (by_count ? (int)best.size() >= c.top_k : found >= c.top_p * whole)) break;
  }
  if (best.empty()) return top;  // Every logit is NaN.
  const auto end = best.begin() + std::min<long>(c.top_k, best.size());
  std::nth_element(best.begin(), end - 1, best.end(), std::greater<float>());
  std::sort(best.begin(), end, std::greater<float>());
  if (by_count)
    for (auto logit = best.begin(); logit != end; ++logit) whole += mass_of(*logit);
  auto last = best.begin();
  for (double mass = mass_of(*last); last + 1 != end && mass < c.top_p * whole;) mass += mass_of(*++last);
  return *last;
}

// Fills `best` with the tokens of the largest logits, largest first. Returns the row's logsumexp.
double likeliest(const float* logits, int size, int count, int* best) {
  // Most stretches of this many logits cannot improve `best`, and are skipped whole.
  constexpr int kStretch = 16 * kLanes;
  int kept = 0;
  for (int start = 0; start < size && count; start += kStretch) {
    const int stop = std::min(size, start + kStretch);
    if (kept == count && !(largest_of(logits + start, stop - start) > logits[best[count - 1]])) continue;
    for (int token = start; token < stop; ++token) {
      if (kept == count && !(logits[token] > logits[best[count - 1]])) continue;
      int place = kept < count ? kept++ : count - 1;
      for (; place && logits[best[place - 1]] < logits[token]; --place) best[place] = best[place - 1];
      best[place] = token;
    }
  }
  const float top = count ? logits[best[0]] : largest_of(logits, size);
  return top + std::log(whole_mass(logits, size, top, 1));
}

int choose(const ChoiceCall& c) {
  const float top = largest_of(c.logits, c.size);
  const int greedy = (std::find(c.logits, c.logits + c.size, top) - c.logits) % c.size;
  if (c.temperature == 0) return greedy;
  double least = top + c.temperature * std::log(c.min_p);
  if (c.top_k < c.size || c.top_p < 1) least = std::max<double>(least, cut(c, top));

  const auto bits = [&](uint64_t token) {
    uint64_t x = c.key + token * 0x9E3779B97F4A7C15;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9;
    return (x ^ x >> 27) * 0x94D049BB133111EB ^ 1ull << 63;
  };
  const auto score = [&](int token) {
    const double uniform = ((bits(token) >> 12) + 0.5) * 0x1p-52;
    return ((double)c.logits[token] - top) / c.temperature - std::log(-std::log(uniform));
  };
  int chosen = greedy;
  double best = score(chosen);
  for (int token = 0; token < c.size; ++token) {
    if (c.logits[token] < least) continue;
    // The Gumbel noise is below -log(1 - u), which is at most ln(2) x (the leading one bits of u + 1). This cheap bound
    // rules out nearly every token without computing its logarithms.
    const double most_noise = 0.6932 * (__builtin_clzll(~bits(token) | 1) + 1);
    if (c.logits[token] - top < (best - most_noise) * c.temperature) continue;
    if (const double own = score(token); own > best) best = own, chosen = token;
  }
  return chosen;
}
