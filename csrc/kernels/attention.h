// Attention and its gradients, with an online softmax and nothing stored for each edge.
//
// A row's edges go in batches, and a batch in stages: scores, exponentials, then the updates of the row's
// sums. The edges within a stage are independent, which hides the long latency of each. The backward pass
// recomputes the scores twice, by destination and by source, so that every sum has one writer.
#pragma once

#include "head_group.h"
#include "vector_math.h"

namespace jgs {
namespace {

// This many gathered rows, 512 bytes each at 8 heads of 16, stay in the first-level cache between a batch's
// stages.
constexpr int kBatchEdges = 8;
// Prefetching runs this many edges ahead. That is more than a batch, so its last stage already fetches for
// the next.
constexpr int kAttentionAhead = 12;

// Where a pass accumulates one of its outputs for a row: in the result or, for a piece of a long row, in its
// carry.
template <class T>
JGS_INLINE T* PassOutput(const Attention& problem, const void* carry, int output, int64_t row) {
  if (!carry) return static_cast<T*>(problem.outputs[output]) + row * problem.output_sizes[output];
  T* place = static_cast<T*>(const_cast<void*>(carry));
  for (int earlier = 0; earlier < output; ++earlier) place += problem.output_sizes[earlier];
  return place;
}

template <class T>
int64_t CarryBytes(const Attention& problem) {
  return (problem.output_sizes[0] + problem.output_sizes[1] + problem.output_sizes[2]) * sizeof(T);
}

// Calls first(i, link) for each edge of a batch, then between(size), then last(i, link) for each edge.
template <bool kTransposed, class Group, class First, class Between, class Last>
JGS_INLINE void ForEachBatch(const Group& group, const RowTask& task, int64_t row, First first,
                             Between between, Last last) {
  const Rows& rows = group.problem.rows;
  const Span span(rows, task, row);
  for (int64_t position = span.begin; position < span.end;) {
    Link links[kBatchEdges];
    int64_t ahead[kBatchEdges];
    int size = 0;
    for (; size < kBatchEdges && position < span.end; ++position) {
      ahead[size] = Min(position + kAttentionAhead, rows.num_edges - 1);
      group.template Prefetch<kTransposed, 0>(ahead[size]);
      Link link = ReadLink(rows, row, position);
      if (JGS_UNLIKELY(!Exists(rows, link))) continue;
      if constexpr (kTransposed) link = {link.destination, link.source, link.edge};
      first(size, link);
      links[size++] = link;
    }
    between(size);
    for (int i = 0; i < size; ++i) {
      group.template Prefetch<kTransposed, 1>(ahead[i]);
      last(i, links[i]);
    }
  }
}

template <class V>
JGS_INLINE void AddProduct(Element<V>* to, V a, V b) {
  Store(to, MultiplyAdd(a, b, Load<V>(to)));
}

// The base-2 logarithm of a row's length, rounded up.
JGS_INLINE int CeilLog2Length(const Rows& rows, int64_t row) {
  return 63 - __builtin_clzll(2 * Max<int64_t>(int64_t{rows.stop[row]} - rows.start[row], 1) - 1);
}

// A row's softmax so far. An edge weighs exp(score - largest) / 2^halvings, where the divisor is at least the
// row's length. It rounds nothing, and keeps the sum of the messages from overflowing where their mean does
// not.
template <class Group>
struct Softmax {
  using T = typename Group::T;
  using V = typename Group::V;

  JGS_INLINE Softmax(const Group& group, const void* carry, int64_t row)
      : group(group),
        carry(carry),
        row(row),
        sum(PassOutput<T>(group.problem, carry, 0, row) + group.DeepOffset(0)),
        halvings(CeilLog2Length(group.problem.rows, row)) {
    group.ForEachVector([&](int64_t, int64_t at) JGS_LAMBDA { Store(sum + at, V{}); });
    if (IsBroken(group.problem.rows, row)) total = Splat<V>(kNan<T>);
  }

  // exp(scores - largest). While all scores are -inf they weigh 0; a score of NaN or +inf gives NaN.
  JGS_INLINE V Weights(V scores, V halvings = V{}) const {
    return Exp(scores - (largest == -kInfinity<T> ? V{} : largest), halvings);
  }

  JGS_INLINE void Raise(V candidate) {
    const V previous = largest;
    largest = Better<true>(candidate, largest);
    if (started) {
      typename Group::PerHead shrink;
      shrink.Set(Weights(previous));
      total *= shrink.Get();
      group.ForEachVector([&](int64_t head, int64_t at)
                              JGS_LAMBDA { Store(sum + at, Load<V>(sum + at) * shrink[head]); });
    }
    started = true;
  }

  JGS_INLINE void Finish() const {
    StoreFirst(PassOutput<T>(group.problem, carry, 1, row) + group.first, largest, group.count);
    const V reported = carry ? total : total * T(int64_t{1} << halvings);
    StoreFirst(PassOutput<T>(group.problem, carry, 2, row) + group.first, reported, group.count);
    if (carry) return;
    typename Group::PerHead inverse;
    inverse.Set(total == 0 ? V{} : 1 / total);
    group.ForEachVector([&](int64_t head, int64_t at)
                            JGS_LAMBDA { Store(sum + at, Load<V>(sum + at) * inverse[head]); });
  }

  const Group& group;
  const void* carry;
  int64_t row;
  T* sum;
  int halvings;
  V largest = Splat<V>(-kInfinity<T>), total{};
  bool started = false;
};

template <class Group>
JGS_INLINE void Attend(const Group& group, const RowTask& task, int64_t row) {
  using V = typename Group::V;
  Softmax<Group> softmax(group, task.carry, row);
  typename Group::PerHead weights[kBatchEdges];
  V largest = softmax.largest;
  const V halvings = Splat<V>(softmax.halvings);
  ForEachBatch<false>(
      group, task, row,
      [&](int i, const Link& link) JGS_LAMBDA {
        weights[i].Set(group.Scores(link));
        largest = Better<true>(weights[i].Get(), largest);
      },
      [&](int size) JGS_LAMBDA {
        softmax.Raise(largest);
        for (int i = 0; i < size; ++i) {
          weights[i].Set(softmax.Weights(weights[i].Get(), halvings));
          softmax.total += weights[i].Get();
        }
      },
      [&](int i, const Link& link) JGS_LAMBDA {
        if (group.problem.scale.data) weights[i].Set(group.Scaled(weights[i].Get(), link));
        const auto deep = group.Operands(link);
        group.ForEachVector([&](int64_t head, int64_t at) JGS_LAMBDA {
          AddProduct(softmax.sum + at, weights[i][head], deep.Message(at));
        });
      });
  softmax.Finish();
}

template <class T>
void MergeSoftmaxes(const Attention& problem, int64_t row, const char* carries, int64_t pieces, void*) {
  using Group = HeadGroup<T, Score::kDot, 0>;  // merging computes no score
  using V = typename Group::V;
  for (int64_t first = 0; first < problem.heads; first += Group::kHeads) {
    const Group group(problem, first);
    Softmax<Group> softmax(group, nullptr, row);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const char* carry = carries + piece * CarryBytes<T>(problem);
      const auto read = [&](int output) {
        const T* values = PassOutput<T>(problem, carry, output, row);
        return LoadWithin<V>(values + first, values + problem.heads);
      };
      const V largest = read(1);
      softmax.Raise(largest);
      typename Group::PerHead weights;
      weights.Set(softmax.Weights(largest));
      softmax.total += weights.Get() * read(2);
      const T* sum = PassOutput<T>(problem, carry, 0, row) + group.DeepOffset(0);
      group.ForEachVector([&](int64_t head, int64_t at)
                              JGS_LAMBDA { AddProduct(softmax.sum + at, weights[head], Load<V>(sum + at)); });
    }
    softmax.Finish();
  }
}

// With p = softmax(score) and gain = sum(cotangent * message), the gradient of an edge's score is
// p * (scale * gain - expected), where `expected` is the row's sum of p * scale * gain, or sum(cotangent *
// out).
template <bool kToSources, class Group>
JGS_INLINE void Differentiate(const Group& group, const RowTask& task, int64_t row) {
  using T = typename Group::T;
  using V = typename Group::V;
  constexpr bool kGat = Group::kScore == Score::kGat, kGatv2 = Group::kScore == Score::kGatv2;
  const Attention& problem = group.problem;
  const V initial = Splat<V>(IsBroken(problem.rows, row) ? kNan<T> : 0);
  const auto start_output = [&](int output) JGS_LAMBDA {
    T* sum = PassOutput<T>(problem, task.carry, output, row) + group.DeepOffset(0);
    group.ForEachVector([&](int64_t, int64_t at) JGS_LAMBDA { Store(sum + at, initial); });
    return sum;
  };
  const auto dot_cotangent = [&](int64_t destination, auto read) JGS_LAMBDA {
    const T* cotangent = group.DeepRow(problem.cotangent, destination);
    return group.SumOverWidth([&](int64_t at, V sum)
                                  JGS_LAMBDA { return MultiplyAdd(Load<V>(cotangent + at), read(at), sum); });
  };
  const auto store_for_edge = [&](void* gradient, const Link& link, V values) JGS_LAMBDA {
    if (!kToSources && gradient)
      StoreFirst(static_cast<T*>(gradient) + group.FlatOffset(link.edge), values, group.count);
  };

  // The gradient of the row's own operand of the score, key or query, and that of value or att.
  V own_flat = initial;
  T* const own = kGat ? nullptr : start_output(0);
  T* const other = kToSources != kGatv2 ? start_output(1) : nullptr;
  V row_expected{};
  if constexpr (!kToSources) {
    const T* out = group.DeepRow(problem.out, row);
    row_expected = dot_cotangent(row, [&](int64_t at) JGS_LAMBDA { return Load<V>(out + at); });
    // Merging adds up a row's pieces, so only the first of them reports this.
    const bool is_first = task.begin <= problem.rows.start[row];
    StoreFirst(PassOutput<T>(problem, task.carry, 2, row) + group.first, is_first ? row_expected : V{},
               group.count);
  }

  V probabilities[kBatchEdges], gains[kBatchEdges];
  const auto first = [&](int i, const Link& link) JGS_LAMBDA {
    const auto deep = group.Operands(link);
    probabilities[i] = (group.Scores(link) - group.Flat(problem.lse_top, link.destination)) -
                       group.Flat(problem.lse_rest, link.destination);
    gains[i] = dot_cotangent(link.destination, [&](int64_t at) JGS_LAMBDA { return deep.Message(at); });
  };
  const auto between = [&](int size) JGS_LAMBDA {
    for (int i = 0; i < size; ++i) probabilities[i] = Exp(probabilities[i]);
  };
  const auto last = [&](int i, const Link& link) JGS_LAMBDA {
    const V expected = kToSources ? group.Flat(problem.expected, link.destination) : row_expected;
    V score_gradient = probabilities[i] * (group.Scaled(gains[i], link) - expected);
    store_for_edge(problem.bias_gradient, link, score_gradient);
    store_for_edge(problem.scale_gradient, link, probabilities[i] * gains[i]);
    if constexpr (kGat) {
      score_gradient *= group.Slope(group.Mixed(link));
      own_flat += score_gradient;
      store_for_edge(problem.features_gradient, link, score_gradient);
      if constexpr (!kToSources) return;
    }
    typename Group::PerHead pulls, weights;
    pulls.Set(Group::kScore == Score::kDot ? score_gradient * group.constant : score_gradient);
    weights.Set(group.Scaled(probabilities[i], link));
    const auto deep = group.Operands(link);
    const T* cotangent = group.DeepRow(problem.cotangent, link.destination);
    T* features = !kToSources && deep.features
                      ? static_cast<T*>(problem.features_gradient) + group.DeepOffset(link.edge)
                      : nullptr;
    group.ForEachVector([&](int64_t head, int64_t at) JGS_LAMBDA {
      const V pull = pulls[head], weight = weights[head], incoming = Load<V>(cotangent + at);
      if constexpr (kGatv2) {
        const V mixed = deep.Key(at) + deep.Query(at), sloped = pull * group.Slope(mixed);
        const V mixed_gradient = sloped * Load<V>(deep.att + at);
        Store(own + at, Load<V>(own + at) +
                            (kToSources ? MultiplyAdd(weight, incoming, mixed_gradient) : mixed_gradient));
        if constexpr (!kToSources) AddProduct(other + at, sloped, mixed);
        if (features) Store(features + at, mixed_gradient);
      } else {
        if constexpr (!kGat) AddProduct(own + at, pull, kToSources ? deep.Query(at) : deep.Key(at));
        if constexpr (kToSources) AddProduct(other + at, weight, incoming);
        if (features) Store(features + at, MultiplyAdd(pull, deep.Query(at), weight * incoming));
      }
    });
  };
  ForEachBatch<kToSources>(group, task, row, first, between, last);
  if constexpr (kGat)
    StoreFirst(PassOutput<T>(problem, task.carry, 0, row) + group.first, own_flat, group.count);
}

template <class T>
void MergeSums(const Attention& problem, int64_t row, const char* carries, int64_t pieces, void*) {
  for (int output = 0; output < kPassOutputs; ++output) {
    T* sum = PassOutput<T>(problem, nullptr, output, row);
    for (int64_t piece = 0; piece < pieces; ++piece) {
      const T* part = PassOutput<T>(problem, carries + piece * CarryBytes<T>(problem), output, row);
      for (int64_t at = 0; at < problem.output_sizes[output]; ++at)
        sum[at] = piece ? sum[at] + part[at] : part[at];
    }
  }
}

template <class Group, Pass kPass>
void WalkHeads(const Attention& problem, const RowTask& shared_task, void*) {
  const RowTask task = shared_task;
  for (int64_t first = 0; first < problem.heads; first += Group::kHeads) {
    const Group group(problem, first);
    for (int64_t row = task.first_row; row < task.last_row; ++row) {
      if constexpr (kPass == Pass::kForward) {
        Attend(group, task, row);
      } else {
        Differentiate<kPass == Pass::kToSources>(group, task, row);
      }
    }
  }
}

template <class Group>
RowKernel<Attention> ChoosePass(const Attention& problem) {
  using T = typename Group::T;
  const int64_t carry_bytes = CarryBytes<T>(problem);
  if (problem.pass == Pass::kForward)
    return {WalkHeads<Group, Pass::kForward>, MergeSoftmaxes<T>, carry_bytes, 0};
  if (problem.pass == Pass::kToSources)
    return {WalkHeads<Group, Pass::kToSources>, MergeSums<T>, carry_bytes, 0};
  return {WalkHeads<Group, Pass::kToDestinations>, MergeSums<T>, carry_bytes, 0};
}

template <Score kScore>
RowKernel<Attention> ChooseGroup(const Attention& problem) {
  if (problem.key.type == Type::kF64) return ChoosePass<HeadGroup<double, kScore, 0>>(problem);
  // At this common width a head is two vectors, and a loop over them would cost as much as their arithmetic.
  constexpr int kUnrolledWidth = 16;
  if constexpr (kNarrowBytes == 32) {
    if (problem.width == kUnrolledWidth && (kScore == Score::kGat || !problem.features.data)) {
      return ChoosePass<HeadGroup<float, kScore, kUnrolledWidth>>(problem);
    }
  }
  return ChoosePass<HeadGroup<float, kScore, 0>>(problem);
}

RowKernel<Attention> ChooseAttention(const Attention& problem) {
  if (problem.score == Score::kGat) return ChooseGroup<Score::kGat>(problem);
  return problem.score == Score::kGatv2 ? ChooseGroup<Score::kGatv2>(problem)
                                        : ChooseGroup<Score::kDot>(problem);
}

}  // namespace
}  // namespace jgs
