// A few float32 rows times a large matrix, as in a language model's step for one token. The time goes into reading the
// matrix, so it is read once, in its own dtype. The order of each sum depends only on its length.
#if defined(__x86_64__)
#include <immintrin.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "buffers.h"
#include "handler.h"
#include "parallel.h"

#define XTENSOR_VECTORS __attribute__((target("avx2,fma,f16c")))

namespace {

constexpr int kLanes = 8, kDepth = 4;
constexpr int64_t kWeightsPerThread = 1 << 18;  // fewer are read before a thread wakes

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};

XTENSOR_VECTORS inline __m256 Load(const float* from) { return _mm256_loadu_ps(from); }

XTENSOR_VECTORS inline __m256 Load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

XTENSOR_VECTORS inline __m256 Load(const Bfloat16* from) {
  const __m256i bits = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(bits, 16));
}

XTENSOR_VECTORS inline __m256 Load(const Float16* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// `count` elements, and zeros after them.
template <typename Element>
XTENSOR_VECTORS inline __m256 Load(const Element* from, int64_t count) {
  if (count >= kLanes) return Load(from);
  Element padded[kLanes] = {};
  std::copy_n(from, count, padded);
  return Load(padded);
}

struct Product {
  const float* x;
  const XLA_FFI_Buffer& matrix;
  float* result;
  int64_t rows, length, columns;
  bool transposed;  // the matrix is (columns, length)
};

template <typename Weight>
XTENSOR_VECTORS inline float Dot(const float* x, const Weight* w, int64_t length) {
  __m256 sums[kDepth] = {};
  int64_t k = 0;
  for (; k + kDepth * kLanes <= length; k += kDepth * kLanes) {
    __builtin_prefetch(reinterpret_cast<const char*>(w + k) + 2048);
#pragma GCC unroll 4
    for (int n = 0; n < kDepth; ++n) {
      sums[n] = _mm256_fmadd_ps(Load(x + k + n * kLanes), Load(w + k + n * kLanes), sums[n]);
    }
  }
  __m256 sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; k < length; k += kLanes) sum = _mm256_fmadd_ps(Load(x + k, length - k), Load(w + k, length - k), sum);
  const __m128 half = _mm256_castps256_ps128(sum) + _mm256_extractf128_ps(sum, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}

template <int kCount, typename Weight>
XTENSOR_VECTORS inline void AddRows(const float* x, const Weight* w, int64_t stride, int64_t width, float* sums) {
  __m256 factors[kCount];
  for (int k = 0; k < kCount; ++k) factors[k] = _mm256_set1_ps(x[k]);
  for (int64_t j = 0; j < width; j += kLanes) {
    __m256 sum = Load(sums + j, width - j);
#pragma GCC unroll 4
    for (int k = 0; k < kCount; ++k) sum = _mm256_fmadd_ps(factors[k], Load(w + k * stride + j, width - j), sum);
    if (j + kLanes <= width) {
      _mm256_storeu_ps(sums + j, sum);
    } else {
      std::memcpy(sums + j, &sum, (width - j) * sizeof(float));
    }
  }
}

template <typename Weight>
XTENSOR_VECTORS void Columns(const Product& p, int64_t first, int64_t stop) {
  const auto* w = static_cast<const Weight*>(p.matrix.data);
  if (p.transposed) {
    for (int64_t j = first; j < stop; ++j) {
      for (int64_t i = 0; i < p.rows; ++i) {
        p.result[i * p.columns + j] = Dot(p.x + i * p.length, w + j * p.length, p.length);
      }
    }
    return;
  }
  for (int64_t i = 0; i < p.rows; ++i) std::fill(p.result + i * p.columns + first, p.result + i * p.columns + stop, 0);
  for (int64_t k = 0; k < p.length;) {
    const bool whole = k + kDepth <= p.length;
    for (int64_t i = 0; i < p.rows; ++i) {
      const float* x = p.x + i * p.length + k;
      float* sums = p.result + i * p.columns + first;
      whole ? AddRows<kDepth>(x, w + k * p.columns + first, p.columns, stop - first, sums)
            : AddRows<1>(x, w + k * p.columns + first, p.columns, stop - first, sums);
    }
    k += whole ? kDepth : 1;
  }
}

XTENSOR_VECTORS void AnyWeight(const Product& p, int64_t first, int64_t stop) {
  switch (p.matrix.dtype) {
    case XLA_FFI_DataType_BF16:
      return Columns<Bfloat16>(p, first, stop);
    case XLA_FFI_DataType_F16:
      return Columns<Float16>(p, first, stop);
    case XLA_FFI_DataType_S8:
      return Columns<int8_t>(p, first, stop);
    default:
      return Columns<float>(p, first, stop);
  }
}

template <bool kTransposed>
XLA_FFI_Error* ThinProduct(XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Buffer &x = xtensor::Operand(frame, 0), &matrix = xtensor::Operand(frame, 1);
  const int64_t length = matrix.dims[kTransposed], columns = matrix.dims[!kTransposed];
  const int64_t rows = x.rank == 1 ? 1 : x.dims[0] * x.dims[1] / length;
  auto* result = static_cast<float*>(xtensor::Result(frame, 0).data);
  const Product product{static_cast<const float*>(x.data), matrix, result, rows, length, columns, kTransposed};
  const int64_t threads = std::clamp<int64_t>(length * columns / kWeightsPerThread, 1, xtensor::PoolThreads(frame));
  // A task's part of the result stays in the first-level cache. Whole cache lines keep the threads apart.
  const int64_t parts = kTransposed ? 8 * threads : std::max(threads, rows * columns / 4096);
  const int64_t width = (columns + 16 * parts - 1) / (16 * parts) * 16;
  xtensor::ParallelFor(frame, (columns + width - 1) / width, threads,
                       [&](int64_t n) { AnyWeight(product, n * width, std::min((n + 1) * width, columns)); });
  return nullptr;
}

}  // namespace

// These run only where matmul_avx2.cc registers its own.
XTENSOR_HANDLER(thin_product_n, ThinProduct<false>);
XTENSOR_HANDLER(thin_product_t, ThinProduct<true>);
#endif
