// The largest or smallest element along the middle of three axes. NaN wins, and -0 is below 0.
#include <algorithm>
#include <cstdint>
#include <limits>

#include "buffers.h"
#include "handler.h"
#include "parallel.h"
#include "vectorized.h"

namespace {

// Compares integers that are ordered like the floats, or in reverse if `flip` is -1, with every NaN at the top.
template <typename Bits>
struct Order {
  static constexpr Bits kTop = std::numeric_limits<Bits>::max(), kBottom = std::numeric_limits<Bits>::min();
  static Bits SignOf(Bits bits) { return static_cast<Bits>(bits >> (8 * sizeof(Bits) - 1)); }

  Bits Key(Bits bits) const {
    const Bits nan = SignOf(static_cast<Bits>(infinity - (bits & kTop)));
    return static_cast<Bits>(((bits ^ (SignOf(bits) & kTop) ^ flip) & ~nan) | (kTop & nan));
  }

  Bits Float(Bits key) const { return static_cast<Bits>(key ^ flip ^ (SignOf(static_cast<Bits>(key ^ flip)) & kTop)); }

  Bits infinity, flip;
};

template <typename Bits>
inline void Fold(const XLA_FFI_Buffer& x, void* result, int64_t first, int64_t stop, Order<Bits> order) {
  const int64_t length = x.dims[1], inner = x.dims[2];
  for (int64_t n = first; n < stop; ++n) {
    const Bits* __restrict from = static_cast<const Bits*>(x.data) + n * length * inner;
    Bits* __restrict best = static_cast<Bits*>(result) + n * inner;
    if (inner == 1) {
      Bits top = order.kBottom;
      for (int64_t k = 0; k < length; ++k) top = std::max(top, order.Key(from[k]));
      *best = order.Float(top);
      continue;
    }
    std::fill_n(best, inner, order.kBottom);
    for (int64_t k = 0; k < length; ++k) {
      for (int64_t j = 0; j < inner; ++j) best[j] = std::max(best[j], order.Key(from[k * inner + j]));
    }
    for (int64_t j = 0; j < inner; ++j) best[j] = order.Float(best[j]);
  }
}

XTENSOR_VECTORIZED void AnyFloat(const XLA_FFI_Buffer& x, void* result, int64_t first, int64_t stop, int16_t flip) {
  switch (x.dtype) {
    case XLA_FFI_DataType_F16:
      return Fold<int16_t>(x, result, first, stop, {0x7C00, flip});
    case XLA_FFI_DataType_BF16:
      return Fold<int16_t>(x, result, first, stop, {0x7F80, flip});
    case XLA_FFI_DataType_F32:
      return Fold<int32_t>(x, result, first, stop, {0x7F800000, flip});
    default:
      return Fold<int64_t>(x, result, first, stop, {0x7FF0000000000000, flip});
  }
}

template <bool kLargest>
XLA_FFI_Error* Extremum(XLA_FFI_CallFrame* frame) {
  constexpr int64_t kTaskElements = 1 << 16, kTasksPerThread = 4;  // fewer are done before a thread wakes
  const XLA_FFI_Buffer& x = xtensor::Operand(frame, 0);
  const int64_t outer = x.dims[0], tasks = std::min(outer, outer * x.dims[1] * x.dims[2] / kTaskElements + 1);
  xtensor::ParallelFor(frame, tasks, std::min(tasks / kTasksPerThread, xtensor::PoolThreads(frame)), [&](int64_t n) {
    AnyFloat(x, xtensor::Result(frame, 0).data, n * outer / tasks, (n + 1) * outer / tasks, kLargest ? 0 : -1);
  });
  return nullptr;
}

}  // namespace

XTENSOR_HANDLER(max, Extremum<true>);
XTENSOR_HANDLER(min, Extremum<false>);
