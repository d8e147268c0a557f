// Multiplies on the f64 tensor cores. Single precision widens to them exactly, and where they are
// as fast as the f32 units they leave far more issue slots and shared memory free.

#include "warp_tile.cuh"

class DoubleEngine : public WarpTile {
 public:
  INLINE explicit DoubleEngine(u32 rank) : WarpTile(rank) {}

  template <int Share = plan::rows.share>
  INLINE void multiply(const FragmentOfA& a, const FragmentOfB& b) {
    auto a_real = [&](int i, int k) { return convert<c128>(a.number(i, k)).real; };
    auto b_real = [&](int j, int k) { return convert<c128>(b.number(j, k)).real; };
    accumulate<Share, f64, f64>(real_, a_real, b_real);
    if constexpr (is_complex<plan::Accumulator>) {
      auto a_imaginary = [&](int i, int k) { return convert<c128>(a.number(i, k)).imaginary; };
      auto b_imaginary = [&](int j, int k) { return convert<c128>(b.number(j, k)).imaginary; };
      accumulate<Share, f64, f64>(imaginary_, a_real, b_imaginary);
      accumulate<Share, f64, f64>(real_, a_imaginary,
                                  [&](int j, int k) { return -b_imaginary(j, k); });
      accumulate<Share, f64, f64>(imaginary_, a_imaginary, b_real);
    }
  }

  INLINE Sums<result_columns> finish() const {
    return collect([&](int i, int j, int nth) { return total<plan::Accumulator>(i, j, nth); });
  }

 private:
  template <class T>
  INLINE T total(int i, int j, int nth) const {
    if constexpr (is_complex<T>) {
      return convert<T>(c128{real_[i][j][nth], imaginary_[i][j][nth]});
    } else {
      return convert<T>(real_[i][j][nth]);
    }
  }

  f64 real_[down][across][4] = {};
  f64 imaginary_[down][across][4] = {};
};
