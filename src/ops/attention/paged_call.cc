#include "ops/attention/paged_call.h"

#include <algorithm>
#include <utility>

namespace softfuse {
namespace {

ConstView checked_pool(const Checks& checks, std::string_view name, const ConstView& given) {
  const ConstView pool = checks.input(name, given);
  if (pool.shape.size() != 4 || pool.shape[0] == 0 || pool.shape[1] == 0 || pool.shape[2] == 0) {
    checks.fail(name, " has shape ", pool.shape,
                "; expected (pages, key heads, page size, size) with page_table, and a slot");
  }
  return pool;
}

// Every key of every sequence is the pool's first slot.
ConstView first_slot_of(ConstView pool, int64_t keys) {
  pool.shape = {1, pool.shape[1], keys, pool.shape[3]};
  pool.strides[0] = pool.strides[2] = 0;
  return pool;
}

PagePool pool_of(const ConstView& view) {
  return {.count = view.shape[0],
          .size = static_cast<std::uint32_t>(view.shape[2]),
          .page_step = broadcast_stride(view, 0),
          .slot_step = broadcast_stride(view, 2)};
}

}  // namespace

PagedCall::AsDense::AsDense(const Checks& checks, const AttentionInputs& paged,
                            AttentionOptions given)
    : inputs(paged), options(std::move(given)) {
  if (!paged.page_table || !paged.key_lengths)
    checks.fail("only one of page_table and key_lengths is given; expected both");
  if (options.score.lengths)
    checks.fail("lengths is given with page_table; expected key_lengths alone");
  if (options.cu_seqlens)
    checks.fail("cu_seqlens is given with page_table; expected a call for each number of queries");
  if (options.score.causal <= Causal::kSquare &&
      (options.score.causal != Causal::kNone || options.score.window.is_set())) {
    checks.fail(options.score.causal == Causal::kNone ? "window" : "causal",
                R"( is given with page_table; expected causal="lower_right" or "upper_left")");
  }
  const ConstView k = checked_pool(checks, "k", paged.k);
  const ConstView v = checked_pool(checks, "v", paged.v);
  checks.shape("v", v, {k.shape[0], k.shape[1], k.shape[2], v.shape[3]});
  const Dims& shape = paged.q.shape;
  if (shape.size() != 4 || shape[1] % k.shape[1] != 0 || shape[3] != k.shape[3]) {
    checks.fail("q has shape ", shape, "; expected (sequences, a multiple of ", k.shape[1],
                " heads, queries, ", k.shape[3], ") for pages of shape ", k.shape);
  }

  table = checks.input("page_table", *paged.page_table, Kind::kInteger);
  if (table.shape.size() != 2 || table.shape[0] != shape[0]) {
    checks.fail("page_table has shape ", table.shape, "; expected (", shape[0], ", most pages)");
  }
  if (std::max<int64_t>(table.shape[1], 1) > PagePool::kMostKeys / k.shape[2]) {
    checks.fail("page_table has ", table.shape[1], " pages of ", k.shape[2],
                " for a sequence; expected room for at most 2^30 keys");
  }
  inputs.k = first_slot_of(k, table.shape[1] * k.shape[2]);
  inputs.v = first_slot_of(v, table.shape[1] * k.shape[2]);
  table.shape = {shape[0], 1, 1, table.shape[1]};
  table.strides = {table.strides[0], 0, 0, table.strides[1]};

  ConstView lengths = checks.input("key_lengths", *paged.key_lengths, Kind::kInteger);
  checks.shape("key_lengths", lengths, {shape[0]});
  lengths.shape = {shape[0], 1, 1};
  lengths.strides = {lengths.strides[0], 0, 0};
  options.score.lengths = lengths;
}

PagedCall::PagedCall(std::string_view operation, const AttentionInputs& inputs,
                     const AttentionOptions& options, PagedProblem& problem)
    : problem_(problem),
      dense_(Checks(operation, inputs.q.device), inputs, options),
      call_(operation, dense_.inputs, dense_.options, problem) {
  problem.key_pool = pool_of(source().input("k", inputs.k));
  problem.value_pool = pool_of(source().input("v", inputs.v));
  source().input("page_table", dense_.table, Kind::kInteger);
}

void PagedCall::finish(const BatchedArray& result, bool joins) {
  // Sequences that share one row of the table must not become one matrix.
  joins &= dense_.table.shape[0] == 1 || dense_.table.strides[0] != 0;
  call_.finish({result, {&problem_.table, &dense_.table, Along::kKeys}}, joins);
  problem_.k.first.rows = problem_.v.first.rows = 1;
}

Backend& PagedCall::start(const Context& context) {
  Backend& backend = call_.start(context);
  if (source().reads_host_arrays() && problem_.rows.count > 0) check_values();
  return backend;
}

void PagedCall::check_values() const {
  const Checks& checks = call_.checks();
  const PagePool& pool = problem_.key_pool;
  // A sequence's matrices are neighbours, and see the same keys.
  const int64_t step = problem_.batch.count / dense_.table.shape[0];
  for (int64_t matrix = 0; matrix < problem_.batch.count; matrix += step) {
    const int64_t length = problem_.key_length(matrix * problem_.height());
    if (!problem_.has_room_for(length)) {
      checks.fail("key_lengths holds ", length, "; expected 0 to ", problem_.masking.total,
                  ", which is all that page_table has room for");
    }
    const Span sight = problem_.keys_of(matrix, {0, problem_.height()});
    if (sight.size() == 0) continue;
    const PagedMatrix keys = problem_.k_of(matrix);
    for (int64_t entry = sight.first / pool.size; entry * pool.size < sight.last; ++entry) {
      if (const int64_t page = keys.page_at(entry); !pool.has(page))
        checks.fail("page_table holds ", page, "; expected 0 to ", pool.count - 1);
    }
  }
}

}  // namespace softfuse
