// What the tensor-core engines share: a warp's grid of 16 x 8 products, see `mma`.
//
// Which row, column or depth a lane holds is free, so long as A, B and the result agree. So
// lanes load plain vectors in the operands' own order, and no layout needs a transpose.

#include "fragment.cuh"

class WarpTile {
  static constexpr u32 warps_down = plan::rows.threads / 8;
  static constexpr u32 warps_across = plan::columns.threads / 8;
  // Warps are numbered along the shorter side, which is that of a shared factor.
  static constexpr bool down_first = warps_down < warps_across;

 public:
  // The threads that work on one matrix.
  static constexpr int workers = 32 * warps_down * warps_across;
  // Workers this far apart have the same rows, or the same columns.
  static constexpr int row_period = down_first ? 32 * warps_down : workers;
  static constexpr int column_period = down_first ? workers : 32 * warps_across;

  INLINE explicit WarpTile(u32 worker) {
    u32 warp = worker / 32, lane = worker % 32;
    seat_.row = (down_first ? warp % warps_down : warp / warps_across) * 8 + lane / 4;
    seat_.column = (down_first ? warp / warps_down : warp % warps_across) * 8 + lane / 4;
    seat_.depth = lane % 4;
  }

  INLINE Seat seat() const { return seat_; }

 protected:
  static constexpr int down = plan::rows.count / 2, across = plan::columns.count;
  // A lane ends with the columns that two neighbouring seats loaded.
  static constexpr Deal result_columns = {plan::columns.threads / 2, 2 * across,
                                          2 * plan::columns.run};

  // Adds one product of A's and B's element types. a(i, k) and b(j, k) give the packed words.
  template <class A, class B, class Sum, class WordOfA, class WordOfB>
  static INLINE void accumulate(Sum (&sums)[down][across][4], WordOfA a, WordOfB b) {
    constexpr int per_word = ceil_divide<int>(4, sizeof(A)), words = plan::depths.count / per_word;
#pragma unroll
    for (int i = 0; i < down; ++i) {
      decltype(a(0, 0)) left[2 * words], right[words];
#pragma unroll
      for (int nth = 0; nth < 2 * words; ++nth) left[nth] = a(2 * i + nth % 2, nth / 2 * per_word);
#pragma unroll
      for (int j = 0; j < across; ++j) {
#pragma unroll
        for (int nth = 0; nth < words; ++nth) right[nth] = b(j, nth * per_word);
        mma(A{}, B{}, sums[i][j], left, right);
      }
    }
  }

  // sum(i, j, nth) gives the total of one register of one product.
  template <class Total>
  INLINE Sums<result_columns> collect(Total sum) const {
    constexpr int run = plan::columns.run;
    Sums<result_columns> sums;
    sums.seat = {seat_.row, seat_.column / 8 * 4 + seat_.depth, 0};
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
  Seat seat_;
};
