// The products of one backward pass over tiles of scores. They run in turn on the same rows' terms,
// and share their scratch memory.
#pragma once

#include "ops/matmul/call.h"
#include "ops/matmul/folded_product.h"

namespace softfuse {

// `Problem` is that of the product which finds the rows' residues.
template <class Problem>
class ProductSequence {
 public:
  ProductSequence(const Backend& backend, RowTermsMap& terms) : backend_(backend), terms_(terms) {}

  // `plan(column)` gives the product that writes the residues there.
  template <class Plan>
  void place_residues(Arena& arena, const Dims& score_shape, const Plan& plan) {
    residues_ = arena.take<double>(terms_.rows.count);
    place(arena, of_residues_.emplace(plan(residue_column(residues_, score_shape))));
  }

  template <class Product>
  void place(Arena& arena, Product& product) {
    product.place(arena);
    scratch_bytes_ = std::max(scratch_bytes_, product.scratch_bytes(backend_));
  }

  // After every product.
  void place_shared(Arena& arena) {
    place_terms(arena, terms_);
    scratch_ = arena.take<std::byte>(static_cast<int64_t>(scratch_bytes_));
  }

  // `amend(residues)` may add to them, before they are taken out of the terms.
  template <class Amend>
  void find_terms(const Amend& amend) {
    backend_.run_map(terms_);
    if (!of_residues_) return;
    run(*of_residues_);
    amend(residues_);
    terms_.residues = residues_;
    backend_.run_map(terms_);
  }

  template <class Product>
  void run(Product& product) const {
    product.run(backend_, terms_, scratch_);
  }

 private:
  const Backend& backend_;
  RowTermsMap& terms_;
  double* residues_ = nullptr;
  std::optional<FoldedProduct<Problem>> of_residues_;
  std::size_t scratch_bytes_ = 0;
  std::byte* scratch_ = nullptr;
};

}  // namespace softfuse
