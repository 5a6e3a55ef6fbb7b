// A depthwise convolution in float32, and its kernel's gradient. Images are (batch, height, width, channels), and
// already padded. The last operand holds the two strides and then the two dilations.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "buffers.h"
#include "handler.h"
#include "parallel.h"
#include "vectorized.h"

namespace {

constexpr int64_t kMostTasks = 16, kProductsPerThread = 1 << 19;

struct Geometry {
  const XLA_FFI_Buffer &image, &kernel, &output;
  const int32_t* steps;

  int64_t Channels() const { return image.dims[3]; }
  int64_t Taps() const { return kernel.dims[0] * kernel.dims[1]; }
  int64_t Rows() const { return output.dims[0] * output.dims[1]; }
  int64_t RowSize() const { return output.dims[2] * Channels(); }

  // The first pixel that a tap meets in a row of the output.
  const float* Met(int64_t row, int64_t tap) const {
    const int64_t top = row / output.dims[1] * image.dims[1] + row % output.dims[1] * steps[0];
    const int64_t pixel = (top + tap / kernel.dims[1] * steps[2]) * image.dims[2] + tap % kernel.dims[1] * steps[3];
    return static_cast<const float*>(image.data) + pixel * Channels();
  }
};

inline void AddProducts(const float* x, const float* y, float* __restrict sums, int64_t count) {
  for (int64_t n = 0; n < count; ++n) sums[n] += x[n] * y[n];
}

XTENSOR_VECTORIZED void OutputRow(const Geometry& g, int64_t row) {
  const int64_t channels = g.Channels();
  float* sums = static_cast<float*>(g.output.data) + row * g.RowSize();
  std::fill_n(sums, g.RowSize(), 0);
  for (int64_t tap = 0; tap < g.Taps(); ++tap) {
    const float *x = g.Met(row, tap), *w = static_cast<const float*>(g.kernel.data) + tap * channels;
    for (int64_t j = 0; j < g.output.dims[2]; ++j) {
      AddProducts(x + j * g.steps[1] * channels, w, sums + j * channels, channels);
    }
  }
}

// A row is summed in float32, and the rows in float64.
XTENSOR_VECTORIZED void GradientRow(const Geometry& g, int64_t row, float* sums, double* totals) {
  const int64_t channels = g.Channels();
  const float* y = static_cast<const float*>(g.output.data) + row * g.RowSize();
  for (int64_t tap = 0; tap < g.Taps(); ++tap) {
    const float* x = g.Met(row, tap);
    std::fill_n(sums, channels, 0);
    for (int64_t j = 0; j < g.output.dims[2]; ++j) {
      AddProducts(x + j * g.steps[1] * channels, y + j * channels, sums, channels);
    }
    for (int64_t c = 0; c < channels; ++c) totals[tap * channels + c] += sums[c];
  }
}

// The tasks do not depend on the number of threads, so neither do the sums.
template <typename Work>
void InTasks(const XLA_FFI_CallFrame* frame, const Geometry& g, Work work) {
  const int64_t wanted = g.Rows() * g.RowSize() * g.Taps() / kProductsPerThread;
  xtensor::ParallelFor(frame, kMostTasks, std::min(wanted, xtensor::PoolThreads(frame)), [&](int64_t task) {
    work(task, task * g.Rows() / kMostTasks, (task + 1) * g.Rows() / kMostTasks);
  });
}

const int32_t* Steps(const XLA_FFI_CallFrame* frame) {
  return static_cast<const int32_t*>(xtensor::Operand(frame, 2).data);
}

XLA_FFI_Error* Depthwise(XLA_FFI_CallFrame* frame) {
  const Geometry g{xtensor::Operand(frame, 0), xtensor::Operand(frame, 1), xtensor::Result(frame, 0), Steps(frame)};
  InTasks(frame, g, [&](int64_t, int64_t first, int64_t stop) {
    for (int64_t row = first; row < stop; ++row) OutputRow(g, row);
  });
  return nullptr;
}

XLA_FFI_Error* KernelGradient(XLA_FFI_CallFrame* frame) {
  const Geometry g{xtensor::Operand(frame, 0), xtensor::Result(frame, 0), xtensor::Operand(frame, 1), Steps(frame)};
  const int64_t size = g.Taps() * g.Channels();
  std::vector<double> totals(kMostTasks * size);
  InTasks(frame, g, [&](int64_t task, int64_t first, int64_t stop) {
    std::vector<float> sums(g.Channels());
    for (int64_t row = first; row < stop; ++row) GradientRow(g, row, sums.data(), &totals[task * size]);
  });
  for (int64_t n = size; n < kMostTasks * size; ++n) totals[n % size] += totals[n];
  std::copy_n(totals.begin(), size, static_cast<float*>(g.kernel.data));
  return nullptr;
}

}  // namespace

XTENSOR_HANDLER(depthwise, Depthwise);
XTENSOR_HANDLER(depthwise_kernel_gradient, KernelGradient);
