// The exact sum of products of floats, rounded once, over the vectors that the including file defines.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "buffers.h"

namespace {

typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8 * kLanes)));
typedef int64_t Bits __attribute__((vector_size(8 * kLanes), aligned(8 * kLanes)));
typedef float Floats __attribute__((vector_size(4 * kLanes)));

constexpr int64_t kSign = INT64_MIN, kExponent = int64_t{0x7FF} << 52;
constexpr double kRounding = 1.01 * 0x1p-53;  // of one addition, with room for the errors of a bound itself

inline int64_t CeilDiv(int64_t x, int64_t y) { return (x + y - 1) / y; }

XTENSOR_VECTORS inline Doubles Splat(double x) { return x - Doubles{}; }
XTENSOR_VECTORS inline Doubles Abs(Doubles x) { return Doubles(Bits(x) & ~kSign); }
XTENSOR_VECTORS inline Doubles Min(Doubles x, Doubles y) { return x < y ? x : y; }
XTENSOR_VECTORS inline Doubles Max(Doubles x, Doubles y) { return x > y ? x : y; }

XTENSOR_VECTORS inline double Total(Doubles x) {
  double total = 0;
  for (int n = 0; n < kLanes; n += 2) total += x[n] + x[n + 1];
  return total;
}

// Zeros follow the first `count`.
XTENSOR_VECTORS inline Doubles Load(const float* from, int64_t count = kLanes) {
  Floats floats{};
  if (count >= kLanes) {
    std::memcpy(&floats, from, sizeof floats);
  } else {
    for (int n = 0; n < kLanes; ++n) floats[n] = n < count ? from[n] : 0;
  }
  return Widen(floats);
}

// At most the value of the lowest bit that is set, and infinity for zero.
XTENSOR_VECTORS inline Doubles Quantum(Doubles x) {
  const Doubles size = Abs(x);
  return size == 0 ? Splat(INFINITY) : size - Doubles(Bits(size) & (Bits(size) - 1));
}

// A float dtype that float32 holds. An operand gives its digits and its lowest normal exponent.
class Format {
 public:
  explicit Format(const XLA_FFI_Buffer& operand) {
    const auto* numbers = static_cast<const int64_t*>(operand.data);
    narrow_ = numbers[0] < 24;
    shift_ = std::ldexp(1.5, 53 - numbers[0]);
    smallest_normal_ = std::ldexp(1.0, numbers[1]);
  }

  XTENSOR_VECTORS Floats Round(Doubles x) const {
    if (narrow_) {  // adding a large number drops the digits that the format lacks
      const Doubles large = Min(Max(Doubles(Bits(x) & kExponent), Splat(smallest_normal_)), Splat(0x1p200)) * shift_;
      x = Doubles(Bits((Abs(x) + large) - large) | (Bits(x) & kSign));
    }
    return __builtin_convertvector(x, Floats);
  }

  // Stores the first `count` of `sums`, which are within `error` of the true ones. Calls `doubt` with each lane that this
  // leaves open. A double holds every sum of these products, so one that is not finite is right.
  template <typename Doubt>
  XTENSOR_VECTORS void Store(Doubles sums, Doubles error, float* to, int64_t count, Doubt doubt) const {
    error = Abs(sums) < INFINITY ? error : Doubles{};
    const Floats low = Round(sums - error), high = Round(sums + error);
    if (count >= kLanes) {
      std::memcpy(to, &low, sizeof low);
    } else {
      for (int n = 0; n < count; ++n) to[n] = low[n];
    }
    if (AreSame(low, high)) return;
    for (int n = 0; n < std::min<int64_t>(count, kLanes); ++n) {
      if (error[n] > 0 && (low[n] != high[n] || std::signbit(low[n]) != std::signbit(high[n]))) doubt(n);
    }
  }

 private:
  bool narrow_;
  double shift_, smallest_normal_;
};

// A number as doubles that share no bit, the smallest first, after Shewchuk.
class Expansion {
 public:
  void Add(double x) {
    int kept = 0;
    for (int n = 0; n < count_; ++n) {
      const double sum = x + parts_[n], from_part = sum - x, lost = (x - (sum - from_part)) + (parts_[n] - from_part);
      if (lost != 0) parts_[kept++] = lost;
      x = sum;
    }
    if (x != 0) parts_[kept++] = x;
    count_ = kept;
  }

  // The odd one of its neighbours, which rounds to a float as the number itself does.
  double ToOdd() const {
    double sum = 0, lost = 0;
    for (int n = count_ - 1; n >= 0 && lost == 0; --n) {
      const double before = sum;
      sum += parts_[n];
      lost = parts_[n] - (sum - before);
    }
    int64_t bits;
    std::memcpy(&bits, &sum, sizeof bits);
    if (lost != 0) bits = (bits - ((lost < 0) != (sum < 0))) | 1;
    std::memcpy(&sum, &bits, sizeof bits);
    return sum;
  }

 private:
  double parts_[640];  // one for each bit that a sum can have
  int count_ = 0;
};

// Of finite `x[k] * y[k]`, or of `x[k]` without `y`. Each pass takes the leading bits off every term and adds those
// without error, after Rump, Ogita and Oishi.
XTENSOR_VECTORS inline float ExactSum(const float* x, const float* y, int64_t length, const Format& format) {
  constexpr int64_t kBlock = 1024, kChains = 4;  // of additions that do not wait for each other
  Expansion total;
  for (int64_t start = 0; start < length; start += kBlock) {
    Doubles terms[kBlock / kLanes];
    const int64_t rest = std::min(kBlock, length - start), count = CeilDiv(rest, kLanes * kChains) * kChains;
    const auto term = [&](int64_t k, int64_t lanes) XTENSOR_VECTORS {
      return y ? Load(x + start + k, lanes) * Load(y + start + k, lanes) : Load(x + start + k, lanes);
    };
    Doubles sizes{};
    int64_t n = 0;
    for (; n < rest / kLanes; ++n) sizes += Abs(terms[n] = term(n * kLanes, kLanes));
    for (; n < count; ++n) sizes += Abs(terms[n] = term(n * kLanes, rest - n * kLanes));
    // What a pass leaves of a block is 2**40 times smaller.
    Doubles large = Doubles(Bits(Splat(Total(sizes))) & kExponent) * 12;
    for (bool remains = large[0] > 0; remains; large *= 0x1p-40) {
      Doubles sums[kChains] = {large, large, large, large};
      Bits left{};
      for (n = 0; n < count; n += kChains) {
        for (int64_t chain = 0; chain < kChains; ++chain) {
          const Doubles before = sums[chain];
          sums[chain] += terms[n + chain];
          left |= Bits(terms[n + chain] -= sums[chain] - before);
        }
      }
      total.Add(Total(((sums[0] - large) + (sums[1] - large)) + ((sums[2] - large) + (sums[3] - large))));
      remains = false;
      for (int lane = 0; lane < kLanes; ++lane) remains |= (left[lane] & ~kSign) != 0;
    }
  }
  return format.Round(Splat(total.ToOdd()))[0];
}

}  // namespace
