// Included once per instruction set, which defines kLanes first.
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Bits __attribute__((vector_size(4 * kLanes)));
constexpr int kVecs = kPanel / kLanes;  // vectors across a panel

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
