// Multiplies integers of any width exactly on the 8-bit tensor cores.
//
// With x = sum of x_p 2^(8p), a product modulo 2^(8n) is the sum over p + q < n of
// x_p y_q 2^(8(p + q)). Products with equal p + q share a 32-bit sum, which wraps.

#include "warp_tile.cuh"

class LimbEngine : public WarpTile {
 public:
  INLINE explicit LimbEngine(u32 rank) : WarpTile(rank) {}

  template <int Share = plan::rows.share>
  INLINE void multiply(const FragmentOfA& a, const FragmentOfB& b) {
    multiply_limbs<Share, 0, 0>(a, b);
    if constexpr (places == 8) {
      if (++steps_ % steps_between_carries == 0) carry();
    }
  }

  INLINE Sums<result_columns> finish() const {
    return collect([&](int i, int j, int nth) {
      // Nothing carries out of the top word, so its places add up in 32 bits.
      constexpr int below_top = places == 8 ? 4 : 0;
      u32 top = 0;
#pragma unroll
      for (int place = below_top; place < places; ++place) {
        top += sums_[place][i][j][nth] << 8 * (place - below_top);
      }
      plan::Accumulator total = plan::Accumulator{top} << 8 * below_top;
#pragma unroll
      for (int place = 0; place < below_top; ++place) {
        total += i64{static_cast<i32>(sums_[place][i][j][nth])} * (1 << 8 * place);
      }
      return total;
    });
  }

 private:
  static constexpr int places = sizeof(plan::D::Element);

  // The low four sums of a 64-bit result must not wrap. The fullest takes 4 products of at most
  // 255^2 at each of up to 32 k a step, and 256 steps of that stay below 2^31.
  static constexpr u32 steps_between_carries = 256;

  // Only the top limb of a signed number has a sign.
  template <class T, int Limb>
  static INLINE auto limb_type() {
    if constexpr (is_signed_integer<T> && Limb == sizeof(T) - 1) {
      return i8{};
    } else {
      return u8{};
    }
  }

  template <int Share, int P, int Q>
  INLINE void multiply_limbs(const FragmentOfA& a, const FragmentOfB& b) {
    using A = FragmentOfA::T;
    using B = FragmentOfB::T;
    accumulate<Share, decltype(limb_type<A, P>()), decltype(limb_type<B, Q>())>(
        sums_[P + Q], [&](int i, int k) { return a.limbs(i, k, P); },
        [&](int j, int k) { return b.limbs(j, k, Q); });
    if constexpr (Q + 1 < sizeof(B) && P + Q + 1 < places) {
      multiply_limbs<Share, P, Q + 1>(a, b);
    } else if constexpr (P + 1 < sizeof(A) && P + 1 < places) {
      multiply_limbs<Share, P + 1, 0>(a, b);
    }
  }

  INLINE void carry() {
#pragma unroll
    for (int place = 0; place < places / 2; ++place) {
#pragma unroll
      for (int index = 0; index < down * across * 4; ++index) {
        int i = index / 4 / across, j = index / 4 % across, nth = index % 4;
        sums_[place + 1][i][j][nth] += static_cast<i32>(sums_[place][i][j][nth]) >> 8;
        sums_[place][i][j][nth] &= 0xff;
      }
    }
  }

  u32 sums_[places][down][across][4] = {};
  u32 steps_ = 0;
};
