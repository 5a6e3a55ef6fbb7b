// Sums floats over the middle of three axes, each rounded once. A sum in doubles decides nearly all.
#pragma once

#include <vector>

#include "exact_sum.h"
#include "handler.h"
#include "parallel.h"

namespace {

constexpr int64_t kRun = 256;  // terms that are added one by one
constexpr int64_t kStripsOfATask = 16, kTermsOfATask = 1 << 15, kTermsPerThread = 1 << 18;

struct Sums {
  Doubles total, size, quantum;

  XTENSOR_VECTORS static Sums Empty() { return {Splat(0), Splat(0), Splat(INFINITY)}; }
  XTENSOR_VECTORS void Add(Doubles x) { Add({x, Abs(x), Quantum(x)}); }
  XTENSOR_VECTORS void Add(const Sums& x) { total += x.total, size += x.size, quantum = Min(quantum, x.quantum); }

  // No addition rounds while the sizes fit a double's digits.
  XTENSOR_VECTORS Doubles Error(int64_t length) const {
    return size < quantum * 0x1p52 ? Doubles{} : size * ((std::min(length, kRun) + length / kRun + kLanes + 4) * kRounding);
  }
};

XTENSOR_VECTORS void SumRows(const float* x, int64_t rows, int64_t length, const Format& format, float* to) {
  for (int64_t top = 0; top < rows; top += kLanes) {
    Sums strip = Sums::Empty();
    for (int64_t lane = 0; lane < std::min<int64_t>(kLanes, rows - top); ++lane) {
      const float* row = x + (top + lane) * length;
      Sums sums = Sums::Empty();
      for (int64_t start = 0; start < length; start += kRun * kLanes) {
        Sums run = Sums::Empty();
        for (int64_t k = start; k < std::min(length, start + kRun * kLanes); k += kLanes) run.Add(Load(row + k, length - k));
        sums.Add(run);
      }
      strip.total[lane] = Total(sums.total), strip.size[lane] = Total(sums.size);
      for (int n = 0; n < kLanes; ++n) strip.quantum[lane] = std::min<double>(strip.quantum[lane], sums.quantum[n]);
    }
    format.Store(strip.total, strip.Error(length), to + top, rows - top,
                 [&](int lane) { to[top + lane] = ExactSum(x + (top + lane) * length, nullptr, length, format); });
  }
}

XTENSOR_VECTORS void SumColumns(const float* x, int64_t columns, int64_t length, int64_t stride, const Format& format,
                                float* to) {
  Sums strips[kStripsOfATask];
  for (Sums& strip : strips) strip = Sums::Empty();
  for (int64_t start = 0; start < length; start += kRun) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      Sums run = Sums::Empty();
      for (int64_t k = start; k < std::min(length, start + kRun); ++k) run.Add(Load(x + k * stride + j, columns - j));
      strips[j / kLanes].Add(run);
    }
  }
  std::vector<float> column;
  for (int64_t j = 0; j < columns; j += kLanes) {
    const Sums& strip = strips[j / kLanes];
    format.Store(strip.total, strip.Error(length), to + j, columns - j, [&](int lane) {
      column.resize(length);
      for (int64_t k = 0; k < length; ++k) column[k] = x[k * stride + j + lane];
      to[j + lane] = ExactSum(column.data(), nullptr, length, format);
    });
  }
}

// The operands are the terms and the result's format.
XLA_FFI_Error* ExactReduce(XLA_FFI_CallFrame* frame) {
  const XLA_FFI_Buffer& terms = xtensor::Operand(frame, 0);
  const Format format(xtensor::Operand(frame, 1));
  const int64_t outer = terms.dims[0], length = terms.dims[1], inner = terms.dims[2];
  const auto* x = static_cast<const float*>(terms.data);
  auto* to = static_cast<float*>(xtensor::Result(frame, 0).data);
  const int64_t threads = std::min(outer * length * inner / kTermsPerThread, xtensor::PoolThreads(frame));
  const int64_t width = kStripsOfATask * kLanes, across = CeilDiv(inner, width);
  const int64_t height = CeilDiv(kTermsOfATask, length * inner);
  xtensor::ParallelFor(frame, CeilDiv(outer, height) * across, threads, [&](int64_t task) {
    const int64_t top = task / across * height, bottom = std::min(top + height, outer), j = task % across * width;
    if (inner == 1) return SumRows(x + top * length, bottom - top, length, format, to + top);
    for (int64_t i = top; i < bottom; ++i) {
      SumColumns(x + i * length * inner + j, std::min(width, inner - j), length, inner, format, to + i * inner + j);
    }
  });
  return nullptr;
}

}  // namespace
