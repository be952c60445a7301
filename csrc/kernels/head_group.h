// Attention's operands and scores, for as many heads as a vector has lanes.
//
// An operand with one value for each head is called flat, and a row of it is a single vector. In the last
// group, the lanes beyond the last head hold anything and are never stored. An operand with D features for
// each head is called deep, and is read a vector at a time, head by head.
#pragma once

#include "indices.h"
#include "lane_sums.h"

namespace jgs {
namespace {

// With a kWidth of 0, D is read at run time. Any other kWidth is D itself, and rules out deep edge features.
template <class Value, Score kKind, int kWidth>
struct HeadGroup {
  using T = Value;
  using V = Narrow<T>;
  static constexpr Score kScore = kKind;
  static constexpr int kHeads = kLanes<V>;
  static_assert(kWidthMultiple % kLanes<V> == 0);

  // One value for each head, in memory so that any of them can be broadcast.
  struct PerHead {
    T values[kHeads];

    JGS_INLINE void Set(V vector) { Store(values, vector); }
    JGS_INLINE V Get() const { return Load<V>(values); }
    JGS_INLINE V operator[](int64_t head) const { return Splat<V>(values[head]); }
  };

  // The operands of one edge that have D features. GAT has only `value`.
  struct Deep {
    const T *key, *value, *query, *att, *features;

    JGS_INLINE V WithFeatures(V vector, int64_t at) const {
      return features ? vector + Load<V>(features + at) : vector;
    }
    JGS_INLINE V Key(int64_t at) const { return WithFeatures(Load<V>(key + at), at); }
    JGS_INLINE V Query(int64_t at) const { return Load<V>(query + at); }
    JGS_INLINE V Message(int64_t at) const {
      return kScore == Score::kDot ? WithFeatures(Load<V>(value + at), at) : Load<V>(value + at);
    }
  };

  JGS_INLINE HeadGroup(const Attention& problem, int64_t first)
      : problem(problem),
        first(first),
        count(Min<int64_t>(kHeads, problem.heads - first)),
        constant(Splat<V>(T(problem.constant))) {}

  JGS_INLINE int64_t Width() const { return kWidth ? kWidth : problem.width; }
  JGS_INLINE int64_t FlatOffset(int64_t index) const { return index * problem.heads + first; }
  JGS_INLINE int64_t DeepOffset(int64_t index) const { return FlatOffset(index) * Width(); }
  JGS_INLINE V Flat(const Array& array, int64_t index) const {
    return LoadWithin<V>(As<T>(array) + FlatOffset(index), array.end);
  }
  JGS_INLINE const T* DeepRow(const Array& array, int64_t index) const {
    return As<T>(array) + DeepOffset(index);
  }

  JGS_INLINE Deep Operands(const Link& link) const {
    const T* value = DeepRow(kScore == Score::kGatv2 ? problem.key : problem.value, link.source);
    if constexpr (kScore == Score::kGat) return {nullptr, value, nullptr, nullptr, nullptr};
    return {DeepRow(problem.key, link.source), value, DeepRow(problem.query, link.destination),
            kScore == Score::kGatv2 ? DeepRow(problem.att, 0) : nullptr,
            kWidth == 0 && problem.features.data ? DeepRow(problem.features, link.edge) : nullptr};
  }

  // Calls visit(head, offset) for each vector of the group's part of a row.
  template <class Visit>
  JGS_INLINE void ForEachVector(Visit visit) const {
    for (int64_t head = 0; head < count; ++head) ForEachVectorOf(head, visit);
  }

  // Sums over each head's width; step(offset, sum) returns the sum with one more vector of terms.
  template <class Step>
  JGS_INLINE V SumOverWidth(Step step) const {
    V sums[kHeads];
    const auto sum_head = [&](int64_t head) JGS_LAMBDA {
      V sum{};
      if (head < count) ForEachVectorOf(head, [&](int64_t, int64_t at) JGS_LAMBDA { sum = step(at, sum); });
      sums[head] = sum;
    };
    if constexpr (kWidth != 0) {
      JGS_UNROLL for (int head = 0; head < kHeads; ++head) sum_head(head);
    } else {
      for (int head = 0; head < kHeads; ++head) sum_head(head);
    }
    return SumEach(sums);
  }

  // The derivative of the LeakyReLU, which is also what it multiplies by.
  JGS_INLINE V Slope(V mixed) const { return mixed > 0 ? Splat<V>(1) : constant; }

  // What goes into GAT's LeakyReLU.
  JGS_INLINE V Mixed(const Link& link) const {
    V key = Flat(problem.key, link.source);
    if (problem.features.data) key += Flat(problem.features, link.edge);
    return key + Flat(problem.query, link.destination);
  }

  JGS_INLINE V Scores(const Link& link) const {
    const Deep deep = Operands(link);
    V scores;
    if constexpr (kScore == Score::kGat) {
      const V mixed = Mixed(link);
      scores = mixed * Slope(mixed);
    } else if constexpr (kScore == Score::kGatv2) {
      scores = SumOverWidth([&](int64_t at, V sum) JGS_LAMBDA {
        const V mixed = deep.Key(at) + deep.Query(at);
        return MultiplyAdd(mixed * Slope(mixed), Load<V>(deep.att + at), sum);
      });
    } else {
      scores = constant * SumOverWidth([&](int64_t at, V sum) JGS_LAMBDA {
                 return MultiplyAdd(deep.Key(at), deep.Query(at), sum);
               });
    }
    return problem.bias.data ? scores + Flat(problem.bias, link.edge) : scores;
  }

  JGS_INLINE V Scaled(V vector, const Link& link) const {
    return problem.scale.data ? vector * Flat(problem.scale, link.edge) : vector;
  }

  // Prefetches one half of what an edge reads at its source and on itself. A batch's first and last stages
  // take a half each, so that memory is busy during both.
  template <bool kTransposed, int kHalf>
  JGS_INLINE void Prefetch(int64_t position) const {
    const Link link = ReadLink(problem.rows, 0, position);
    const auto flat = [&](const Array& array, int64_t index) JGS_LAMBDA {
      if (kHalf == 0 && array.data) jgs::Prefetch(Address(As<T>(array), FlatOffset(index)));
    };
    const auto deep = [&](const Array& array, int64_t index) JGS_LAMBDA {
      const int64_t bytes = count * Width() * sizeof(T) / 2;
      if (array.data) PrefetchRow(Address(As<T>(array), DeepOffset(index)) + kHalf * bytes, bytes);
    };
    const auto of_score = [&](const Array& array, int64_t index)
                              JGS_LAMBDA { kScore == Score::kGat ? flat(array, index) : deep(array, index); };
    const int64_t source = link.source;
    of_score(kTransposed ? problem.query : problem.key, source);
    deep(kTransposed ? problem.cotangent : problem.value, source);
    if constexpr (kTransposed) {
      flat(problem.lse_top, source);
      flat(problem.lse_rest, source);
      flat(problem.expected, source);
    }
    of_score(problem.features, link.edge);
    flat(problem.bias, link.edge);
    flat(problem.scale, link.edge);
  }

  template <class Visit>
  JGS_INLINE void ForEachVectorOf(int64_t head, Visit visit) const {
    if constexpr (kWidth != 0) {
      JGS_UNROLL for (int d = 0; d < kWidth; d += kLanes<V>) visit(head, head * kWidth + d);
    } else {
      for (int64_t at = head * Width(); at < (head + 1) * Width(); at += kLanes<V>) visit(head, at);
    }
  }

  const Attention problem;
  const int64_t first, count;
  const V constant;
};

}  // namespace
}  // namespace jgs
