// Multiplies on the ordinary arithmetic units, with a register tile per thread.

#include "fragment.cuh"

class FmaEngine {
 public:
  static constexpr int threads_per_matrix =
      plan::rows.threads * plan::columns.threads * plan::k_layout.threads;
  // Threads this far apart have the same rows, or the same columns.
  static constexpr int row_period = threads_per_matrix,
                       column_period = threads_per_matrix / plan::rows.threads;

  INLINE explicit FmaEngine(u32 rank) {
    sums_.coordinate.k = rank % plan::k_layout.threads;
    sums_.coordinate.column = rank / plan::k_layout.threads % plan::columns.threads;
    sums_.coordinate.row = rank / plan::k_layout.threads / plan::columns.threads;
  }

  INLINE Coordinate coordinate() const { return sums_.coordinate; }

  // For the first `Share` of a thread's rows.
  // With `Weighted`, the product is multiplied by `weight` as it is added.
  template <int Share = plan::rows.share, bool Weighted = false>
  INLINE void multiply(const FragmentOfA& a, const FragmentOfB& b, plan::Accumulator weight = {}) {
#pragma unroll
    for (int k = 0; k < plan::k_layout.share; ++k) {
#pragma unroll
      for (int i = 0; i < Share; ++i) {
        plan::Accumulator left = Weighted ? weight * a.number(i, k) : a.number(i, k);
#pragma unroll
        for (int j = 0; j < plan::columns.share; ++j) {
          multiply_add(sums_.value[i][j], left, b.number(j, k));
        }
      }
    }
  }

  INLINE Sums<plan::columns> finish() {
#pragma unroll
    for (int distance = 1; distance < plan::k_layout.threads; distance *= 2) {
#pragma unroll
      for (auto& row : sums_.value) {
#pragma unroll
        for (auto& sum : row) sum = sum + exchange(sum, distance);
      }
    }
    return sums_;
  }

 private:
  static INLINE plan::Accumulator exchange(plan::Accumulator sum, int distance) {
    auto words = bit_cast<Pack<u32, sizeof(sum) / 4>>(sum);
#pragma unroll
    for (u32& word : words.element) word = shuffle_xor<plan::k_layout.threads>(word, distance);
    return bit_cast<plan::Accumulator>(words);
  }

  Sums<plan::columns> sums_ = {};
};
