// Multiplies f16, bf16, or f32 rounded to TF32 on the tensor cores, and sums in f32.

#include "warp_tile.cuh"

class FloatEngine : public WarpTile {
 public:
  INLINE explicit FloatEngine(u32 rank) : WarpTile(rank) {}

  template <int Share = plan::rows.share>
  INLINE void multiply(const FragmentOfA& a, const FragmentOfB& b) {
    accumulate<Share, T, T>(
        sums_, [&](int i, int k) { return packed(a, i, k); },
        [&](int j, int k) { return packed(b, j, k); });
  }

  INLINE Sums<result_columns> finish() const {
    return collect([&](int i, int j, int nth) { return sums_[i][j][nth]; });
  }

 private:
  using T = plan::A::Element;

  template <class Fragment>
  static INLINE u32 packed(const Fragment& fragment, int line, int k) {
    if constexpr (same<typename Fragment::T, f32>) {
      return round_to_tf32(fragment.word(line, k, 0));
    } else {
      return fragment.halves(line, k);
    }
  }

  f32 sums_[down][across][4] = {};
};
