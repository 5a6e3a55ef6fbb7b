// The position of the first largest or smallest element of each row. NaN wins, and the zeros are equal.
#include <algorithm>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>

#include "buffers.h"
#include "handler.h"
#include "parallel.h"
#include "vectorized.h"

namespace {

// An integer that orders the float with these bits. `flip` is -1 to reverse the order, and otherwise 0.
// Masks stand in for branches, which would keep the loop from vectorizing.
template <typename Bits>
inline Bits Rank(Bits bits, Bits infinity, Bits flip) {
  constexpr Bits kTop = std::numeric_limits<Bits>::max();
  const Bits size = bits & kTop, negate = static_cast<Bits>((bits >> (8 * sizeof(Bits) - 1)) ^ flip);
  const Bits nan = static_cast<Bits>(static_cast<Bits>(infinity - size) >> (8 * sizeof(Bits) - 1));
  return static_cast<Bits>((((size ^ negate) - negate) & ~nan) | (kTop & nan));
}

// Finds the best block with a loop that vectorizes, and then reads that block alone again.
template <typename Bits>
inline int32_t FirstBest(const Bits* row, int64_t length, Bits infinity, Bits flip) {
  constexpr int64_t kBlock = 128;
  Bits best = std::numeric_limits<Bits>::min();
  int64_t position = 0;
  for (int64_t start = 0; start < length; start += kBlock) {
    Bits top = best;
    const int64_t stop = std::min(start + kBlock, length);
    for (int64_t n = start; n < stop; ++n) {
      const Bits rank = Rank(row[n], infinity, flip);
      top = rank > top ? rank : top;
    }
    if (top > best) best = top, position = start;
  }
  while (Rank(row[position], infinity, flip) != best) ++position;
  return static_cast<int32_t>(position);
}

template <typename Bits>
inline bool EachRow(const XLA_FFI_Buffer& x, int64_t first, int64_t stop, int32_t* out, Bits infinity, bool largest) {
  const int64_t length = x.dims[x.rank - 1];
  for (int64_t n = first; n < stop; ++n) {
    out[n] = FirstBest<Bits>(static_cast<const Bits*>(x.data) + n * length, length, infinity, largest ? 0 : -1);
  }
  return true;
}

XTENSOR_VECTORIZED bool AnyFloat(const XLA_FFI_Buffer& x, int64_t first, int64_t stop, int32_t* out, bool largest) {
  switch (x.dtype) {
    case XLA_FFI_DataType_F16:
      return EachRow<int16_t>(x, first, stop, out, 0x7C00, largest);
    case XLA_FFI_DataType_BF16:
      return EachRow<int16_t>(x, first, stop, out, 0x7F80, largest);
    case XLA_FFI_DataType_F32:
      return EachRow<int32_t>(x, first, stop, out, 0x7F800000, largest);
    case XLA_FFI_DataType_F64:
      return EachRow<int64_t>(x, first, stop, out, 0x7FF0000000000000, largest);
    default:
      return false;
  }
}

template <bool kLargest>
XLA_FFI_Error* Position(XLA_FFI_CallFrame* frame) {
  constexpr int64_t kTaskElements = 1 << 16, kTasksPerThread = 4;  // fewer are done before a thread wakes
  const XLA_FFI_Buffer& x = xtensor::Operand(frame, 0);
  auto* out = static_cast<int32_t*>(xtensor::Result(frame, 0).data);
  if (!AnyFloat(x, 0, 0, out, kLargest)) return xtensor::MakeError(frame, "argmax and argmin take real floats");
  const int64_t rows = std::accumulate(x.dims, x.dims + x.rank - 1, int64_t{1}, std::multiplies<>());
  const int64_t tasks = std::min(rows, rows * x.dims[x.rank - 1] / kTaskElements + 1), wanted = tasks / kTasksPerThread;
  xtensor::ParallelFor(frame, tasks, wanted > 1 ? std::min(wanted, xtensor::PoolThreads(frame)) : 1, [&](int64_t n) {
    AnyFloat(x, n * rows / tasks, (n + 1) * rows / tasks, out, kLargest);
  });
  return nullptr;
}

}  // namespace

XTENSOR_HANDLER(argmax, Position<true>);
XTENSOR_HANDLER(argmin, Position<false>);
