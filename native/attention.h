// Attention and its gradient, a block of queries at a time, so that the scores stay in the cache. Both round where the
// formula of `nn.attention` does, and give its NaN and infinities. The gradient computes the weights again.
//
// The queries of the heads that share keys are taken as the rows of one matrix.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

#include "products.h"
#include "softmax.h"

namespace {

constexpr int64_t kScoresInBlock = 1 << 16, kFewestQueries = 8 * kTileRows;

// A mask or a bias, as (batch, heads, queries, keys), where any of the first three may be 1. One with no keys is
// absent.
template <typename Element>
struct PerScore {
  const XLA_FFI_Buffer& buffer;

  bool IsGiven() const { return buffer.dims[3] > 0; }

  const Element* Row(int64_t batch, int64_t head, int64_t query) const {
    if (!IsGiven()) return nullptr;
    const int64_t* dims = buffer.dims;
    const auto at = [dims](int axis, int64_t index) { return dims[axis] == 1 ? 0 : index; };
    return static_cast<const Element*>(buffer.data) +
           ((at(0, batch) * dims[1] + at(1, head)) * dims[2] + at(2, query)) * dims[3];
  }
};

// The operands are q, k, v, the mask, the bias, the scale, and `limits`. That has a row for each query: how many keys
// the causal order lets it see, and how many the formula multiplies it by. Attention that is not causal has only the
// first column, which keeps it from its padding, or else no rows.
template <typename Element>
struct Problem {
  explicit Problem(const XLA_FFI_CallFrame* frame)
      : q(xtensor::Operand(frame, 0)),
        k(xtensor::Operand(frame, 1)),
        v(xtensor::Operand(frame, 2)),
        mask{xtensor::Operand(frame, 3)},
        bias{xtensor::Operand(frame, 4)},
        scale(*static_cast<const float*>(xtensor::Operand(frame, 5).data)),
        limits(xtensor::Operand(frame, 6).dims[0] ? static_cast<const int32_t*>(xtensor::Operand(frame, 6).data)
                                                  : nullptr),
        columns(xtensor::Operand(frame, 6).dims[1]) {}

  const XLA_FFI_Buffer &q, &k, &v;
  const PerScore<bool> mask;
  const PerScore<float> bias;
  const float scale;
  const int32_t* const limits;
  const int64_t columns;

  const int64_t queries = q.dims[2], keys = k.dims[2], width = q.dims[3], value_width = v.dims[3];
  const int64_t groups = k.dims[0] * k.dims[1], rows = q.dims[1] / k.dims[1] * queries;
  const int64_t block_rows = std::clamp(kScoresInBlock / keys / kTileRows * kTileRows, kFewestQueries, kBandRows);
  const int64_t blocks = CeilDiv(rows, block_rows);

  bool Hides() const { return (limits && columns == 2) || mask.IsGiven(); }
  int64_t Products() const { return groups * (rows + 2 * kCostOfReading) * keys * (width + value_width); }

  // Rows are counted through all the groups.
  Sight SightOf(int64_t row) const {
    const int64_t query = row % queries, head = row / queries % q.dims[1], batch = row / queries / q.dims[1];
    Sight sight{mask.Row(batch, head, query), bias.Row(batch, head, query), limits ? limits[columns * query] : keys};
    constexpr bool kNone[8] = {};
    while (sight.mask && sight.end >= 8 && std::equal(kNone, kNone + 8, sight.mask + sight.end - 8)) sight.end -= 8;
    while (sight.mask && sight.end > 0 && !sight.mask[sight.end - 1]) --sight.end;
    return sight;
  }

  int64_t SpanOf(int64_t row) const {
    return limits ? std::max(limits[columns * (row % queries + 1) - 1], 1) : keys;
  }
};

// The keys or the values of one group. Where some may be hidden, NaN and infinities are read as zeros.
template <typename Element>
class KeysOrValues {
 public:
  KeysOrValues(const XLA_FFI_Buffer& buffer, int64_t group, int64_t count, bool hides)
      : width_(buffer.dims[3]), given_(static_cast<const Element*>(buffer.data) + group * buffer.dims[2] * width_) {
    if (!hides || AreFinite(given_, count * width_)) return;
    cleaned_.assign(given_, given_ + count * width_);
    for (Element& x : cleaned_) x = IsFinite(x) ? x : Element{};
  }

  bool WereFinite() const { return cleaned_.empty(); }
  const Element* Given(int64_t key) const { return given_ + key * width_; }
  Dense<Element> Matrix() const { return {WereFinite() ? given_ : cleaned_.data(), width_}; }

 private:
  const int64_t width_;
  const Element* const given_;
  std::vector<Element> cleaned_;
};

// Some neighbouring rows of one group.
template <typename Element>
class Block {
 public:
  Block(const Problem<Element>& problem, int64_t first, int64_t count) : p(problem), first(first), count(count) {
    for (int64_t i = 0; i < count; ++i) {
      sights[i] = p.SightOf(first + i);
      reach = std::max(reach, sights[i].end);
    }
  }

  int64_t Stride() const { return RoundUp(reach, 32) + 16; }  // an odd number of lines spreads over the cache's sets
  const Element* Queries() const { return static_cast<const Element*>(p.q.data) + first * p.width; }

  // Finds the weights of the first `reach` keys, and says whether all are numbers.
  bool Weigh(const Source& queries, const Source& keys, float* weights, float* rounded) const {
    Compute({{queries, false, 0, 0}, {keys, false, 0, 0}, weights, Stride(), count, reach, p.width});
    bool are_numbers = true;
    for (int64_t i = 0; i < count; ++i) {
      const float total = Softmax(weights + i * Stride(), reach, sights[i], p.scale);
      Normalize<Element>(weights + i * Stride(), reach, total, rounded + i * Stride());
      are_numbers &= total == total;
    }
    return are_numbers;
  }

  const Problem<Element>& p;
  const int64_t first, count;
  Sight sights[kBandRows];
  int64_t reach = 1;  // no row sees a key from here on
};

// A query that sees a key which is not finite gives NaN. One that sees a value which is not finite adds it.
template <typename Element>
XTENSOR_VECTORS void AddNonFinite(const Block<Element>& block, const KeysOrValues<Element>& keys,
                                  const KeysOrValues<Element>& values, float* out) {
  const int64_t width = block.p.value_width;
  for (int64_t key = 0; key < block.reach; ++key) {
    const bool is_spoiled = !AreFinite(keys.Given(key), block.p.width);
    if (!is_spoiled && AreFinite(values.Given(key), width)) continue;
    for (int64_t i = 0; i < block.count; ++i) {
      const Sight& sight = block.sights[i];
      if (key >= sight.end || (sight.mask && !sight.mask[key])) continue;
      for (int64_t j = 0; j < width; j += kLanes) {
        const Vector value = is_spoiled ? Splat(NAN) : Load(values.Given(key) + j, width - j);
        const Vector sum = Load(out + i * width + j, width - j);
        Store(out + i * width + j, value - value == 0 ? sum : sum + value, width - j);
      }
    }
  }
}

template <typename Element>
void AttendBlock(const Problem<Element>& p, int64_t group, int64_t top, float* result) {
  const Block<Element> block(p, group * p.rows + top, std::min(p.block_rows, p.rows - top));
  const KeysOrValues<Element> keys(p.k, group, block.reach, p.Hides()), values(p.v, group, block.reach, p.Hides());
  float* weights = FloatsOfThisThread(block.count * block.Stride());
  block.Weigh(Dense<Element>(block.Queries(), p.width), keys.Matrix(), weights, weights);

  const Dense<float> mixing(weights, block.Stride(), std::is_same_v<Element, Bfloat16>);
  const Dense<Element> mixed = values.Matrix();
  float* out = result + block.first * p.value_width;
  Compute({{mixing, false, 0, 0}, {mixed, true, 0, 0}, out, p.value_width, block.count, p.value_width, block.reach});
  if (!keys.WereFinite() || !values.WereFinite()) AddNonFinite(block, keys, values, out);
}

XLA_FFI_Error* Attend(XLA_FFI_CallFrame* frame) {
  VisitFloats(xtensor::Operand(frame, 0), [frame](auto* data) {
    const Problem<ElementOf<decltype(data)>> p(frame);
    auto* result = static_cast<float*>(xtensor::Result(frame, 0).data);
    xtensor::ParallelFor(frame, p.groups * p.blocks, ThreadsFor(frame, p.Products()), [&](int64_t task) {
      AttendBlock(p, task / p.blocks, task % p.blocks * p.block_rows, result);
    });
  });
  return nullptr;
}

// One thread's share of the gradients of one group.
template <typename Element>
class Gradients {
 public:
  Gradients(const XLA_FFI_CallFrame* frame, const Problem<Element>& p, int64_t group, int64_t share)
      : p_(p),
        keys_(p.k, group, p.keys, p.Hides()),
        values_(p.v, group, p.keys, p.Hides()),
        cotangent_(static_cast<const Element*>(xtensor::Operand(frame, 7).data)),
        of_queries_(static_cast<float*>(xtensor::Result(frame, 0).data)),
        of_keys_(static_cast<float*>(xtensor::Result(frame, 1).data) + (share * p.groups + group) * p.keys * p.width),
        of_values_(static_cast<float*>(xtensor::Result(frame, 2).data) +
                   (share * p.groups + group) * p.keys * p.value_width),
        of_scores_(frame->rets.size > 3 ? static_cast<float*>(xtensor::Result(frame, 3).data) : nullptr) {
    std::fill_n(of_keys_, p.keys * p.width, 0);
    std::fill_n(of_values_, p.keys * p.value_width, 0);
  }

  // Hidden keys are skipped, unless a zero could meet NaN or an infinity there. Each row then takes the formula's keys.
  void AddRows(int64_t first, int64_t count) {
    const Block<Element> block(p_, first, count);
    const bool are_finite = !p_.Hides() || (AreFinite(block.Queries(), count * p_.width) &&
                                            AreFinite(cotangent_ + first * p_.value_width, count * p_.value_width));
    if (are_finite && Add(block, block.Queries(), p_.Hides())) return;
    const std::vector<Element> zeros(p_.width);
    for (int64_t row = first; row < first + count; ++row) {
      Block<Element> one(p_, row, 1);
      one.reach = p_.SpanOf(row);
      const bool sees_nothing = p_.mask.IsGiven() && one.sights[0].end == 0;
      Add(one, sees_nothing ? zeros.data() : one.Queries(), false);
    }
  }

 private:
  // If it `needs_numbers`, it adds nothing and gives false where a weight is NaN.
  bool Add(const Block<Element>& block, const Element* rows, bool needs_numbers) {
    const int64_t count = block.count, reach = block.reach, stride = block.Stride();
    const int64_t width = p_.width, value_width = p_.value_width;
    float* weights = FloatsOfThisThread(2 * count * stride);
    float* slopes = weights + count * stride;
    float* rounded = std::is_same_v<Element, float> ? weights : slopes;
    const Dense<Element> queries(rows, width), keys = keys_.Matrix(), values = values_.Matrix();
    if (!block.Weigh(queries, keys, weights, rounded) && needs_numbers) return false;

    const Dense<Element> cotangent(cotangent_ + block.first * value_width, value_width);
    const Dense<float> mixing(rounded, stride, std::is_same_v<Element, Bfloat16>);
    Compute({{mixing, true, 0, 0}, {cotangent, true, 0, 0}, of_values_, value_width, reach, value_width, count, true});

    Compute({{cotangent, false, 0, 0}, {values, false, 0, 0}, slopes, stride, count, reach, value_width});
    for (int64_t i = 0; i < count; ++i) {
      float* of_scores = of_scores_ ? of_scores_ + (block.first + i) * p_.keys : nullptr;
      if (of_scores) std::fill(of_scores + reach, of_scores + p_.keys, 0);
      SoftmaxGradient<Element>(slopes + i * stride, weights + i * stride, reach, block.sights[i], p_.scale, of_scores);
    }

    const Dense<float> of_products(slopes, stride);
    Compute({{of_products, false, 0, 0},
             {keys, true, 0, 0},
             of_queries_ + block.first * width,
             width,
             count,
             width,
             reach});
    Compute({{of_products, true, 0, 0}, {queries, true, 0, 0}, of_keys_, width, reach, width, count, true});
    return true;
  }

  const Problem<Element>& p_;
  const KeysOrValues<Element> keys_, values_;
  const Element* const cotangent_;
  float *const of_queries_, *const of_keys_, *const of_values_, *const of_scores_;
};

// The last operand is the cotangent. The results are the gradients of q, k and v, and perhaps of the scores. Those of k
// and v have a leading axis of shares, which the caller adds.
XLA_FFI_Error* AttentionGradient(XLA_FFI_CallFrame* frame) {
  VisitFloats(xtensor::Operand(frame, 0), [frame](auto* data) {
    using Element = ElementOf<decltype(data)>;
    const Problem<Element> p(frame);
    const int64_t shares = xtensor::Result(frame, 1).dims[0];
    xtensor::ParallelFor(frame, p.groups * shares, ThreadsFor(frame, 3 * p.Products()), [&](int64_t task) {
      const int64_t group = task / shares, share = task % shares;
      Gradients<Element> gradients(frame, p, group, share);
      for (int64_t top = share * p.block_rows; top < p.rows; top += shares * p.block_rows) {
        gradients.AddRows(group * p.rows + top, std::min(p.block_rows, p.rows - top));
      }
    });
  });
  return nullptr;
}

}  // namespace
