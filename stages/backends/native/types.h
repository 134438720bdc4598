// Vector types. Each instruction set's .cpp file defines kLanes and then includes this file.
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
constexpr int kVecs = kPanel / kLanes;  // the number of vectors in the width of a panel

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
struct Fp8 {
  uint8_t bits;
};

inline Vec load(const void* from) {
  Vec v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
inline void store(Vec v, float* to) { std::memcpy(to, &v, sizeof v); }

inline float* at_least(std::vector<float>& scratch, long size) {
  if ((long)scratch.size() < size) scratch.resize(size);
  return scratch.data();
}
