#include "ops/attention/paged_call.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <utility>

namespace softfuse {
namespace {

ConstView checked_pool(const Checks& checks, std::string_view name, const ConstView& given) {
  const ConstView pool = checks.input(name, given, Kind::kCache);
  if (pool.shape.size() != 4 || pool.shape[0] == 0 || pool.shape[1] == 0 || pool.shape[2] == 0) {
    checks.fail(name, " has shape ", pool.shape,
                "; expected (pages, key heads, page size, size) with page_table, with none of the "
                "first three 0");
  }
  return pool;
}

// Every key of every sequence is the pool's first slot.
ConstView first_slot_of(ConstView pool, int64_t keys) {
  pool.shape = {pool.shape[1], keys, pool.shape[3]};
  pool.strides = {pool.strides[1], 0, pool.strides[3]};
  return pool;
}

PagePool pool_of(const ConstView& view) {
  return {.count = view.shape[0],
          .size = static_cast<std::uint32_t>(view.shape[2]),
          .page_step = broadcast_stride(view, 0),
          .slot_step = broadcast_stride(view, 2)};
}

void check_options(const Checks& checks, const AttentionOptions& options) {
  const ScoreOptions& score = options.score;
  if (score.lengths || options.cu_seqlens_k) {
    checks.fail(score.lengths ? "lengths" : "cu_seqlens_k",
                " is given with page_table; expected key_lengths alone");
  }
  if (score.causal <= Causal::kSquare && (score.causal != Causal::kNone || score.window.is_set())) {
    checks.fail(score.causal == Causal::kNone ? "window" : "causal=True",
                R"( is given with page_table; expected causal="lower_right", for queries that )",
                R"(are the last tokens, or "upper_left")");
  }
}

// Returns the number of sequences.
int64_t check_queries(const Checks& checks, const Dims& shape, const Dims& of_pages,
                      const std::optional<ConstView>& offsets) {
  const std::size_t rank = shape.size();
  if ((rank != 4 && !(offsets && rank == 3)) || shape[rank - 3] % of_pages[1] != 0 ||
      shape[rank - 1] != of_pages[3]) {
    checks.fail("q has shape ", shape, "; expected (", offsets ? "" : "sequences, ",
                "a multiple of ", of_pages[1], " heads, ", offsets ? "tokens, " : "queries, ",
                of_pages[3], ")", rank == 3 && !offsets ? " or cu_seqlens" : "", ". k has shape ",
                of_pages, ", which is read as (pages, key heads, page size, size)");
  }
  return offsets ? sequences_between(checks, "cu_seqlens", *offsets) : shape[0];
}

}  // namespace

PagedCall::AsDense::AsDense(const Checks& checks, const AttentionInputs& paged,
                            AttentionOptions given)
    : inputs(paged), options(std::move(given)) {
  if (paged.page_table || paged.key_lengths) present_pages(checks, paged);
}

void PagedCall::AsDense::present_pages(const Checks& checks, const AttentionInputs& paged) {
  if (!paged.page_table || !paged.key_lengths)
    checks.fail("only one of page_table and key_lengths is given; expected both");
  check_options(checks, options);
  const ConstView k = checked_pool(checks, "k", paged.k);
  const ConstView v = checked_pool(checks, "v", paged.v);
  checks.shape("v", v, {k.shape[0], k.shape[1], k.shape[2], v.shape[3]});
  const int64_t sequences = check_queries(checks, paged.q.shape, k.shape, options.cu_seqlens);

  ConstView& own = table.emplace(checks.input("page_table", *paged.page_table, Kind::kInteger));
  if (own.shape.size() != 2 || own.shape[0] != sequences) {
    checks.fail(
        "page_table has shape ", own.shape, "; expected (", sequences, ", most pages)",
        options.cu_seqlens ? ", since cu_seqlens holds the offsets of so many sequences" : "");
  }
  const int64_t pages = own.shape[1];
  if (std::max<int64_t>(pages, 1) > PagePool::kMostKeys / k.shape[2]) {
    checks.fail("page_table has ", pages, " pages of ", k.shape[2],
                " for a sequence; expected room for at most 2^30 keys");
  }
  inputs.k = first_slot_of(k, pages * k.shape[2]);
  inputs.v = first_slot_of(v, pages * k.shape[2]);
  if (options.cu_seqlens) {
    table_step = own.strides[0];
    own.shape = {1, pages};
    own.strides = {0, own.strides[1]};
    return;
  }
  own.shape = {sequences, 1, 1, pages};
  own.strides = {own.strides[0], 0, 0, own.strides[1]};

  ConstView lengths = checks.input("key_lengths", *paged.key_lengths, Kind::kInteger);
  checks.shape("key_lengths", lengths, {sequences});
  lengths.shape = {sequences, 1, 1};
  lengths.strides = {lengths.strides[0], 0, 0};
  options.score.lengths = lengths;
}

PagedCall::PagedCall(std::string_view operation, const AttentionInputs& inputs,
                     const AttentionOptions& options, PagedProblem& problem)
    : problem_(problem),
      dense_(Checks(operation, inputs.q.device), inputs, options),
      call_(operation, dense_.inputs, dense_.options, problem) {
  problem.k_scale = bind_scale("k_scale", inputs.k_scale);
  problem.v_scale = bind_scale("v_scale", inputs.v_scale);
  if (!inputs.page_table) return;
  problem.key_pool = pool_of(source().input("k", inputs.k, Kind::kCache));
  problem.value_pool = pool_of(source().input("v", inputs.v, Kind::kCache));
  problem.table_step = dense_.table_step;
  source().input("page_table", *inputs.page_table, Kind::kInteger);
}

CacheScale PagedCall::bind_scale(std::string_view name, const NumberOrArray& scale) {
  const Checks& checks = call_.checks();
  if (const double* number = std::get_if<double>(&scale)) {
    if (!(std::fabs(*number) <= FLT_MAX))
      checks.fail(name, " is ", *number, "; expected a number in float32's range");
    return {.number = *number};
  }
  const ConstView& view = source().input(name, std::get<ConstView>(scale));
  source().keep_narrow();
  const Dims& scores = source().x().shape;
  int64_t sequences = problem_.packing.present() ? problem_.packing.sequences() : 1;
  for (std::size_t axis = 0; axis + 3 < scores.size(); ++axis) sequences *= scores[axis];
  checks.broadcasts(name, view, {sequences, problem_.key_heads});
  return {.array = {operand_of(view).data, view.dtype, sequences, problem_.key_heads,
                    broadcast_stride(view, 0, 2), broadcast_stride(view, 1, 2)}};
}

void PagedCall::finish(const BatchedArray& result, bool joins) {
  // Rows keep to their own heads where tiles are cut by sequence, or must not depend on the batch.
  joins &= problem_.may_split();
  if (!dense_.table) {
    call_.finish({result}, joins);
    if (problem_.length() > PagePool::kMostKeys)
      call_.checks().fail("k has ", problem_.length(), " keys; expected at most 2^30 in a cache");
    problem_.view_as_one_page();
    return;
  }
  // Sequences that share one row of the table must not become one matrix.
  joins &= dense_.table->shape[0] == 1 || dense_.table->strides[0] != 0;
  call_.finish({result, {&problem_.table, &*dense_.table, Along::kKeys}}, joins);
  problem_.k.first.rows = problem_.v.first.rows = 1;
  if (element_count(dense_.table->shape) == 0) problem_.table.first.data = nowhere();
}

Backend& PagedCall::start(const Context& context) {
  Backend& backend = call_.start(context);
  if (dense_.table && source().reads_host_arrays() && problem_.rows.count > 0) {
    for (int64_t sequence = 0; sequence < problem_.sequences(); ++sequence)
      check_sequence(sequence);
  }
  return backend;
}

void PagedCall::check_sequence(int64_t sequence) const {
  const Checks& checks = call_.checks();
  const Packing& packing = problem_.packing;
  const int64_t row = packing.present() ? 0 : sequence * problem_.heads() * problem_.queries;
  const Operand& lengths = problem_.masking.lengths;
  const int64_t length = packing.present() ? packing.keys_of(sequence).last
                                           : lengths.integer_at(lengths.offset(problem_.rows, row));
  if (problem_.is_bad_length(length)) {
    checks.fail("key_lengths holds ", length, "; expected 0 to ", problem_.masking.total,
                ", which is all that page_table has room for");
  }

  Masking masking = problem_.masking;
  masking.queries = packing.present() ? packing.queries.span(sequence).size() : problem_.queries;
  Span sight{};
  for (int64_t query = 0; query < masking.queries; ++query)
    sight = hull(sight, masking.visible_to(query, length, problem_.length()));
  if (sight.size() == 0) return;
  const PagePool& pool = problem_.key_pool;
  const PagedMatrix keys = problem_.k_of({row / problem_.height(), {}, {}, 0, sequence});
  for (int64_t entry = sight.first / pool.size; entry * pool.size < sight.last; ++entry) {
    if (const int64_t page = keys.page_at(entry); !pool.has(page))
      checks.fail("page_table holds ", page, "; expected 0 to ", pool.count - 1, " in entry ",
                  entry, " of sequence ", sequence, ", whose ", length, " keys are in pages of ",
                  pool.size);
  }
}

}  // namespace softfuse
