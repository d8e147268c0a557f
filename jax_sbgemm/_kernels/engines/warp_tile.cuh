// What the tensor-core engines share: a warp's grid of 16 x 8 products, see `mma`.
//
// Which row, column or k a lane holds is free, so long as A, B and the result agree. So
// lanes load plain vectors in the operands' own order, and no layout needs a transpose.

#include "fragment.cuh"

class WarpTile {
  static constexpr u32 warps_down = plan::rows.threads / 8;
  static constexpr u32 warps_across = plan::columns.threads / 8;
  // Warps are numbered along the shorter side, which is that of a shared factor.
  static constexpr bool down_first = warps_down < warps_across;

 public:
  static constexpr int threads_per_matrix = 32 * warps_down * warps_across;
  // Threads this far apart have the same rows, or the same columns.
  static constexpr int row_period = down_first ? 32 * warps_down : threads_per_matrix;
  static constexpr int column_period = down_first ? threads_per_matrix : 32 * warps_across;

  INLINE explicit WarpTile(u32 rank) {
    u32 warp = rank / 32, lane = rank % 32;
    coordinate_.row = (down_first ? warp % warps_down : warp / warps_across) * 8 + lane / 4;
    coordinate_.column = (down_first ? warp / warps_down : warp % warps_across) * 8 + lane / 4;
    coordinate_.k = lane % 4;
  }

  INLINE Coordinate coordinate() const { return coordinate_; }

 protected:
  static constexpr int down = plan::rows.share / 2, across = plan::columns.share;
  // A lane ends with the columns that two neighbouring coordinates loaded.
  static constexpr ThreadLayout result_columns = {plan::columns.threads / 2, 2 * across,
                                                  2 * plan::columns.run};

  // Adds one product of A's and B's element types, for the first `Share` of a thread's rows.
  // a(i, k) and b(j, k) give the packed words.
  template <int Share, class A, class B, class Sum, class WordOfA, class WordOfB>
  static INLINE void accumulate(Sum (&sums)[down][across][4], WordOfA a, WordOfB b) {
    constexpr int per_word = ceil_divide<int>(4, sizeof(A)), rows = Share / 2;
    constexpr int words = least(plan::k_layout.share / per_word, 2), k_run = words * per_word;
#pragma unroll
    for (int product = 0; product < rows * plan::k_layout.share / k_run; ++product) {
      const int i = product % rows, k = product / rows * k_run;
      decltype(a(0, 0)) left[2 * words], right[words];
#pragma unroll
      for (int nth = 0; nth < 2 * words; ++nth) {
        left[nth] = a(2 * i + nth % 2, k + nth / 2 * per_word);
      }
#pragma unroll
      for (int j = 0; j < across; ++j) {
#pragma unroll
        for (int nth = 0; nth < words; ++nth) right[nth] = b(j, k + nth * per_word);
        mma(A{}, B{}, sums[i][j], left, right);
      }
    }
  }

  // sum(i, j, nth) gives the total of one register of one product.
  template <class Total>
  INLINE Sums<result_columns> collect(Total sum) const {
    constexpr int run = plan::columns.run;
    Sums<result_columns> sums;
    sums.coordinate = {coordinate_.row, coordinate_.column / 8 * 4 + coordinate_.k, 0};
#pragma unroll
    for (int i = 0; i < 2 * down; ++i) {
#pragma unroll
      for (int j = 0; j < 2 * across; ++j) {
        sums.value[i][j] = sum(i / 2, j / (2 * run) * run + j % run, i % 2 * 2 + j / run % 2);
      }
    }
    return sums;
  }

 private:
  Coordinate coordinate_;
};
