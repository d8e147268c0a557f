// Multiplies f16 or bf16 with Hopper's wgmma, and sums in f32. Each warpgroup has 64 of the tile's
// rows, and all of its columns. The tensor cores read the swizzled tiles themselves.

#include <wgmma.cuh>

#include "fragment.cuh"

class WarpgroupEngine {
 public:
  static constexpr int threads_per_matrix = 2 * tile_size<ROW>;

  // The shuffle shows the compiler that a warp's lanes agree.
  INLINE explicit WarpgroupEngine(u32 rank)
      : rank_(rank), first_row_(shuffle<32>(rank / 128 * 64, 0)) {}

  // The tiles stay in use for `lag` more stages. Only the first `rows` are needed.
  template <Role>
  INLINE void advance(const Tile<plan::A>& a, const Tile<plan::B>& b, u32 rows) {
    if (first_row_ < rows) start(a, b);
    await<plan::lag>();
  }

  template <Role>
  INLINE void drain() {
    await<0>();
  }

  INLINE Sums<plan::columns> finish() const {
    Sums<plan::columns> sums;
    sums.coordinate = {int(rank_ / 32 * 16 + rank_ % 32 / 4), int(rank_ % 4), 0};
#pragma unroll
    for (int nth = 0; nth < count; ++nth) {
      sums.value[nth / 2 % 2][nth / 4 * 2 + nth % 2] = sums_[nth];
    }
    return sums;
  }

 private:
  static constexpr int count = 2 * plan::columns.share;

  template <class Operand>
  static constexpr bool is_transposed = Operand::layout.inner.axis != K;

  // Where a factor starts, the steps to its next panel and to its next 8 lines, and its swizzle.
  // All are in chunks of 16 bytes.
  template <class Operand>
  static INLINE u64 descriptor(const Tile<Operand>& tile, u32 row_or_column, u32 k) {
    constexpr u32 next_panel = 8 * Operand::layout.middle.size, next_lines = 8 * 8, swizzle = 1;
    auto chunk = [](u32 row_or_column, u32 k) -> u32 {
      return is_transposed<Operand> ? Tile<Operand>::in_panels(k, row_or_column) / 8
                                    : Tile<Operand>::in_panels(row_or_column, k) / 8;
    };
    u32 start = shared_address(tile.start()) / 16 + chunk(row_or_column, 0) + chunk(0, k);
    return u64{swizzle << 30 | next_lines} << 32 | (start + (next_panel << 16));
  }

  INLINE void start(const Tile<plan::A>& a, const Tile<plan::B>& b) {
    pin_sums();
    begin_wgmmas();
#pragma unroll
    for (int k = 0; k < tile_size<K>; k += 16) {
      wgmma<is_transposed<plan::A>, is_transposed<plan::B>>(
          plan::A::Element{}, sums_, descriptor(a, first_row_, k), descriptor(b, 0, k));
    }
    commit_wgmmas();
  }

  template <int Pending>
  INLINE void await() {
    await_wgmmas<Pending>();
    pin_sums();
  }

  INLINE void pin_sums() {
#pragma unroll
    for (f32& sum : sums_) pin(sum);
  }

  u32 rank_, first_row_;
  f32 sums_[count] = {};
};
