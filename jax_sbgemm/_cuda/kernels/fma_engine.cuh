// Multiplies on the ordinary arithmetic units, with a register tile per thread.

#include "fragment.cuh"

class Engine {
 public:
  // The threads that work on one matrix.
  static constexpr int workers = plan::rows.threads * plan::columns.threads * plan::depths.threads;
  // Workers this far apart have the same rows, or the same columns.
  static constexpr int row_period = workers, column_period = workers / plan::rows.threads;

  INLINE explicit Engine(u32 worker) {
    sums_.seat.depth = worker % plan::depths.threads;
    sums_.seat.column = worker / plan::depths.threads % plan::columns.threads;
    sums_.seat.row = worker / plan::depths.threads / plan::columns.threads;
  }

  INLINE Seat seat() const { return sums_.seat; }

  // With `Weighted`, the product is multiplied by `weight` as it is added.
  template <bool Weighted = false>
  INLINE void multiply(const FragmentOfA& a, const FragmentOfB& b, plan::Accumulator weight = {}) {
#pragma unroll
    for (int k = 0; k < plan::depths.count; ++k) {
#pragma unroll
      for (int i = 0; i < plan::rows.count; ++i) {
        plan::Accumulator left = Weighted ? weight * a.number(i, k) : a.number(i, k);
#pragma unroll
        for (int j = 0; j < plan::columns.count; ++j) {
          multiply_add(sums_.value[i][j], left, b.number(j, k));
        }
      }
    }
  }

  INLINE Sums<plan::columns> finish() {
#pragma unroll
    for (int distance = 1; distance < plan::depths.threads; distance *= 2) {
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
    for (u32& word : words.element) word = shuffle_xor<plan::depths.threads>(word, distance);
    return bit_cast<plan::Accumulator>(words);
  }

  Sums<plan::columns> sums_ = {};
};
