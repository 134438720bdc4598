// The kernels built on the compiler's generic vector types, which become NEON on Arm and SSE2 on older x86.
#include "interface.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {
constexpr int kLanes = 4;
#include "types.h"

inline Vec splat(float x) { return Vec{x, x, x, x}; }
template <class T>
inline Bits extend(const T* from) {
  return Bits{from[0], from[1], from[2], from[3]};
}
inline void interleave(Vec even, Vec odd, float* to) {
  for (int lane = 0; lane < kLanes; ++lane) to[2 * lane] = even[lane], to[2 * lane + 1] = odd[lane];
}

#if defined(__aarch64__)
inline Vec multiply_add(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Vec widen(const Half* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits))); }
inline void narrow(float x, Half* to) {
  to->bits = vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(splat(x))), 0);
}
#else
inline Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }

// A half's exponent and mantissa, shifted into a float's fields, give its value divided by 2^112, even for subnormals.
// Infinity and NaN need all of the float's exponent set.
inline Vec widen(const Half* from) {
  Bits bits = {from[0].bits, from[1].bits, from[2].bits, from[3].bits};
  Vec size = (Vec)((bits & 0x7fff) << 13) * 0x1p112f;
  return (Vec)((Bits)size | ((Bits)(size > 65504.0f) & 0x7f800000) | (bits & 0x8000) << 16);
}

inline void narrow(float x, Half* to) {
  if (std::isnan(x)) {
    to->bits = 0x7e00;
    return;
  }
  const float size = std::min(std::fabs(x), 65536.0f);  // This gives the bits of infinity.
  const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
  const int steps = (int)std::nearbyint(std::ldexp(size, 10 - exponent));  // This includes the implicit leading 1.
  to->bits = (std::signbit(x) ? 0x8000 : 0) | (((exponent + 14) << 10) + steps);
}
#endif

#include "tile.h"
#include "packed.h"
#include "linear.h"
#include "attention.h"
#include "latent.h"
#include "delta.h"
#include "layers.h"
#include "choice.h"
}  // namespace

const Kernels kPortable = {linear, attention, latent, recur, layers, read_through, choose, likeliest, rank};
