// The correctly rounded sums and products, for any CPU.
#include <cstring>

#define XTENSOR_VECTORS

namespace {

constexpr int kLanes = 2;
typedef double TwoDoubles __attribute__((vector_size(16)));
typedef float TwoFloats __attribute__((vector_size(8)));

inline TwoDoubles MultiplyAdd(TwoDoubles x, TwoDoubles y, TwoDoubles z) { return x * y + z; }
inline TwoDoubles Widen(TwoFloats x) { return __builtin_convertvector(x, TwoDoubles); }
inline bool AreSame(TwoFloats x, TwoFloats y) { return std::memcmp(&x, &y, sizeof x) == 0; }

}  // namespace

#include "exact_product.h"
#include "exact_reduce.h"

XTENSOR_HANDLER(exact_product_plain, ExactProduct);
XTENSOR_HANDLER(exact_reduce_plain, ExactReduce);
