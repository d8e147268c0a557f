// XLA's operations on one element, special values included. Integers wrap.
#pragma once

#include "arithmetic.cuh"

namespace op {

template <class T>
constexpr bool is_half = same<T, f16> || same<T, bf16>;

template <class T>
INLINE auto unsigned_bits(T x) {
  if constexpr (sizeof(T) == 8) return bit_cast<u64>(x);
  if constexpr (sizeof(T) == 4) return bit_cast<u32>(x);
  if constexpr (sizeof(T) == 2) return u32{bit_cast<u16>(x)};
  if constexpr (sizeof(T) == 1) return u32{bit_cast<u8>(x)};
}

template <class T>
INLINE T from_bits(u64 bits, u64 imaginary = 0) {
  if constexpr (is_complex<T>) {
    using Real = decltype(T::real);
    return {from_bits<Real>(bits), from_bits<Real>(imaginary)};
  } else {
    return bit_cast<Pack<T, 8 / sizeof(T)>>(bits).element[0];
  }
}

template <class T>
INLINE T infinity() {
  return from_bits<f32>(0x7f800000);
}

template <class T>
INLINE Complex<T> complex(T real, T imaginary) {
  return {real, imaginary};
}

// A float saturates as it becomes an integer, and NaN becomes 0.
template <class To, class From>
INLINE To cast(From x) {
  if constexpr (is_half<From>) {
    return cast<To>(convert<f32>(x));
  } else if constexpr (is_complex<From> && !is_complex<To>) {
    return cast<To>(x.real);
  } else if constexpr (is_float<From> && !is_float<To> && !is_half<To> && !is_complex<To> &&
                       !same<To, bool>) {
    constexpr int digits = 8 * sizeof(To) - is_signed_integer<To>;
    constexpr To most = ~0ull >> (64 - digits), fewest = ~most;
    constexpr From limit = From(1ull << (digits - 1)) * 2;
    return x != x ? 0 : x >= limit ? most : x <= From(fewest) ? fewest : static_cast<To>(x);
  } else {
    return convert<To>(x);
  }
}

template <class T>
INLINE bool equal(T x, T y) {
  if constexpr (is_complex<T>) {
    return x.real == y.real && x.imaginary == y.imaginary;
  } else {
    return x == y;
  }
}

template <class T>
INLINE T add(T x, T y) {
  if constexpr (is_float<T> || is_complex<T>) {
    return x + y;
  } else {
    return unsigned_bits(x) + unsigned_bits(y);
  }
}

template <class T>
INLINE T negate(T x) {
  if constexpr (is_complex<T>) {
    return {-x.real, -x.imaginary};
  } else if constexpr (is_float<T>) {
    return -x;
  } else {
    return 0 - unsigned_bits(x);
  }
}

template <class T>
INLINE T subtract(T x, T y) {
  return add(x, negate(y));
}

template <class T, class U>
INLINE T multiply(T x, U y) {
  if constexpr (!same<T, U>) {
    return {x.real * y, x.imaginary * y};
  } else if constexpr (is_float<T> || is_complex<T>) {
    return x * y;
  } else {
    return unsigned_bits(x) * unsigned_bits(y);
  }
}

// The difference of two squares would cancel, and overflow needlessly.
template <class T>
INLINE T square(T x) {
  if constexpr (is_complex<T>) {
    const auto [a, b] = x;
    return {isfinite(a) && fabs(a) == fabs(b) ? 0 : (a - b) * (a + b), a * b * 2};
  } else {
    return multiply(x, x);
  }
}

template <class T>
INLINE T plus_product(T sum, T x, T y) {
  if constexpr (is_float<T> || is_complex<T>) {
    multiply_add(sum, x, y);
    return sum;
  } else {
    return add(sum, multiply(x, y));
  }
}

template <class T>
INLINE T minus_product(T sum, T x, T y) {
  return plus_product(sum, negate(x), y);
}

INLINE Pack<f64, 4> mma(f64 d0, f64 d1, f64 d2, f64 d3, f64 a0, f64 a1, f64 a2, f64 a3, f64 b0,
                        f64 b1) {
  Pack<f64, 4> sums = {d0, d1, d2, d3};
  ::mma(f64{}, f64{}, sums.element, {a0, a1, a2, a3}, {b0, b1});
  return sums;
}

INLINE Pack<f32, 4> mma(f32 d0, f32 d1, f32 d2, f32 d3, f32 a0, f32 a1, f32 a2, f32 a3, f32 b0,
                        f32 b1) {
  auto tf32 = [](f32 x) { return round_to_tf32(bit_cast<u32>(x)); };
  Pack<f32, 4> sums = {d0, d1, d2, d3};
  ::mma(f32{}, f32{}, sums.element, {tf32(a0), tf32(a1), tf32(a2), tf32(a3)}, {tf32(b0), tf32(b1)});
  return sums;
}

// A's two rows take turns, term by term.
template <class Half>
INLINE Pack<f32, 4> mma(f32 d0, f32 d1, f32 d2, f32 d3, Half a0, Half a1, Half a2, Half a3, Half a4,
                        Half a5, Half a6, Half a7, Half b0, Half b1, Half b2, Half b3) {
  auto word = [](Half low, Half high) { return bit_cast<u32>(Pack<Half, 2>{low, high}); };
  Pack<f32, 4> sums = {d0, d1, d2, d3};
  ::mma(Half{}, Half{}, sums.element, {word(a0, a2), word(a1, a3), word(a4, a6), word(a5, a7)},
        {word(b0, b1), word(b2, b3)});
  return sums;
}

// Smith's way, which does not square the divisor. Then C's rules for zeros and infinities.
template <class T>
INLINE Complex<T> divide_complex(Complex<T> x, Complex<T> y) {
  const auto [a, b] = x;
  const auto [c, d] = y;
  const bool is_wide = fabs(c) >= fabs(d);
  const T ratio = (is_wide ? d : c) / (is_wide ? c : d);
  const T size = is_wide ? c + d * ratio : c * ratio + d;
  const Complex<T> quotient = {(is_wide ? a + b * ratio : a * ratio + b) / size,
                               (is_wide ? b - a * ratio : b * ratio - a) / size};
  if (!isnan(quotient.real) || !isnan(quotient.imaginary)) return quotient;

  auto direction = [](T part) { return copysign(T(isinf(part) ? 1 : 0), part); };
  auto scaled = [](T scale, T a, T b, T c, T d) {
    return Complex<T>{scale * (a * c + b * d), scale * (b * c - a * d)};
  };
  if (c == 0 && d == 0) return multiply(x, copysign(infinity<T>(), c));
  if ((isinf(a) || isinf(b)) && isfinite(c) && isfinite(d)) {
    return scaled(infinity<T>(), direction(a), direction(b), c, d);
  }
  if ((isinf(c) || isinf(d)) && isfinite(a) && isfinite(b)) {
    return scaled(0, a, b, direction(c), direction(d));
  }
  return quotient;
}

template <class T>
INLINE T divide(T x, T y) {
  if constexpr (is_complex<T>) {
    return divide_complex(x, y);
  } else if constexpr (same<T, f64>) {
    // CUDA takes a slow path for 0 / y, and forward derivatives are full of zeros.
    const T quotient = (x == 0 ? 0x1p-100 : x) / y;
    return x == 0 ? x * quotient : quotient;
  } else if constexpr (is_float<T>) {
    return x / y;
  } else {
    return y == 0 ? T(-1) : is_signed_integer<T> && y == T(-1) ? negate(x) : T(x / y);
  }
}

template <class T>
INLINE T remainder(T x, T y) {
  if constexpr (is_float<T>) {
    return fmod(x, y);
  } else {
    return y == 0 ? x : is_signed_integer<T> && y == T(-1) ? T(0) : T(x % y);
  }
}

// Both give NaN for any NaN, and count -0 as less than +0.
template <class T>
INLINE T maximum(T x, T y) {
  if constexpr (same<T, f32>) return maximum_or_nan(x, y);
  if constexpr (is_float<T>) {
    if (x == y) return from_bits<T>(unsigned_bits(x) & unsigned_bits(y));
  }
  return x > y || x != x ? x : y;
}

template <class T>
INLINE T minimum(T x, T y) {
  if constexpr (same<T, f32>) return minimum_or_nan(x, y);
  if constexpr (is_float<T>) {
    if (x == y) return from_bits<T>(unsigned_bits(x) | unsigned_bits(y));
  }
  return x < y || x != x ? x : y;
}

template <class T>
INLINE auto absolute(T x) {
  if constexpr (is_complex<T>) {
    // CUDA's hypot can round the largest number up to Inf.
    return fmin(hypot(x.real, x.imaginary), fabs(x.real) + fabs(x.imaginary));
  } else if constexpr (is_float<T>) {
    return fabs(x);
  } else {
    return x < T(0) ? negate(x) : x;
  }
}

template <class T>
INLINE T sign(T x) {
  if constexpr (is_complex<T>) {
    const auto size = absolute(x);
    return size == 0 ? x : T{x.real / size, x.imaginary / size};
  } else {
    return x > T(0) ? T(1) : x < T(0) ? T(-1) : x;
  }
}

template <bool IsSine>
OUT_OF_LINE f32 of_large_angle(f32 x) {
  return IsSine ? sin(x) : cos(x);
}

// CUDA would inline its long reduction of an f32 from this size on, in every call.
template <bool IsSine, class T>
INLINE T sine_or_cosine(T x) {
  if constexpr (same<T, f32>) {
    if (fabs(x) >= 105615.0f) return of_large_angle<IsSine>(x);
  }
  return IsSine ? sin(x) : cos(x);
}

template <class T>
INLINE T invert(T x) {
  return x ^ T(-1);
}

template <class T>
INLINE T shift_left(T x, T by) {
  return unsigned_bits(by) < 8 * sizeof(T) ? unsigned_bits(x) << by : 0;
}

template <bool KeepsSign, class T>
INLINE T shift_right(T x, T by) {
  const T flip = KeepsSign && unsigned_bits(x) >> (8 * sizeof(T) - 1) ? T(-1) : T(0);
  return flip ^ T(unsigned_bits(by) < 8 * sizeof(T) ? unsigned_bits(T(x ^ flip)) >> by : 0);
}

template <class T>
INLINE T population_count(T x) {
  const u64 bits = unsigned_bits(x);
  return count_bits(u32(bits)) + count_bits(u32(bits >> 32));
}

template <class T>
INLINE T leading_zeros(T x) {
  const u64 bits = unsigned_bits(x);
  const int zeros = bits >> 32 ? count_leading_zeros(bits >> 32) : 32 + count_leading_zeros(bits);
  return zeros - (64 - 8 * sizeof(T));
}

template <class T>
INLINE bool is_within(T index, int most) {
  return index >= T(0) && u64(index) <= u64(most);
}

template <class T>
INLINE int clamp_index(T index, int most) {
  return is_within(index, most) ? int(index) : index < T(0) ? 0 : most;
}

// Whether x takes the place of the best so far, in an argmax or an argmin. NaN beats any number.
template <bool Largest, class T>
INLINE bool is_beyond(T x, T best) {
  return (Largest ? x > best : x < best) || (x != x && best == best);
}

// Orders floats by their bits, with NaNs at both ends and -0 before +0.
template <class T>
INLINE auto total_order(T x) {
  using Bits = decltype(unsigned_bits(x));
  const Bits bits = unsigned_bits(x), sign = Bits{1} << (8 * sizeof(T) - 1);
  return bits & sign ? ~bits & (sign - 1) : bits | sign;
}

// NaN goes last.
template <class T>
INLINE bool sorts_before(T x, T y, bool if_tied) {
  return is_beyond<true>(y, x) || (if_tied && !is_beyond<true>(x, y));
}

INLINE int swapped(int row, int one, int other, int rows) {
  return !is_within(other, rows - 1) ? row : row == one ? other : row == other ? one : row;
}

template <int Lanes, class T>
INLINE T from_lane(T x, int lane) {
  auto words = bit_cast<Pack<u32, sizeof(T) / 4>>(x);
#pragma unroll
  for (u32& word : words.element) word = shuffle<Lanes>(word, lane);
  return bit_cast<T>(words);
}

}  // namespace op

// These join CUDA's functions of real numbers.

template <class T>
INLINE Complex<T> exp(Complex<T> z) {
  // C's rules: an infinite real part settles the size, whatever the angle.
  if (isinf(z.real) && !isfinite(z.imaginary)) {
    return z.real < 0 ? Complex<T>{} : Complex<T>{z.real, z.imaginary - z.imaginary};
  }
  // In two halves if need be, since the sine or the cosine may bring it back into range.
  const T whole = exp(z.real), half = exp(z.real / 2);
  auto times = [&](T x) { return isinf(whole) ? half * x * half : whole * x; };
  return {times(cos(z.imaginary)), z.imaginary == 0 ? T(0) : times(sin(z.imaginary))};
}

template <class T>
INLINE Complex<T> log(Complex<T> z) {
  const T large = op::maximum(fabs(z.real), fabs(z.imaginary));
  const T small = op::minimum(fabs(z.real), fabs(z.imaginary));
  const T ratio = small == large ? 1 : small / large;
  // Near the unit circle, |z|^2 - 1 cancels. There these differences are exact, and the FMAs give
  // what rounding took from the squares.
  const T first = large * large, second = small * small;
  T excess = first < T(0.5) ? (first - T(0.5)) + (second - T(0.5)) : (first - 1) + second;
  excess += fused_multiply_add(large, large, -first);
  excess += fused_multiply_add(small, small, -second);
  const bool is_near = fabs(excess) < T(0.5);
  const T rest = log1p(is_near ? excess : ratio * ratio) / 2;
  return {is_near ? rest : log(large) + rest, atan2(z.imaginary, z.real)};
}

template <class T>
INLINE Complex<T> sqrt(Complex<T> z) {
  const T extent = fmax(fabs(z.real), fabs(z.imaginary));
  const T scale = extent > T(0x1p100) ? T(0.25) : extent < T(0x1p-100) ? T(0x1p30) : T(1);
  const Complex<T> scaled = op::multiply(z, scale * scale);
  T large = sqrt((op::absolute(scaled) + fabs(scaled.real)) / 2) / scale;
  T small = large == 0 ? large : fabs(z.imaginary) / (2 * large);
  if (isinf(z.imaginary) && !isnan(z.real)) large = small = op::infinity<T>();
  const T real = z.real < 0 ? small : large, imaginary = z.real < 0 ? large : small;
  return {real, z.imaginary < 0 ? -imaginary : imaginary};
}

template <class T>
INLINE Complex<T> pow(Complex<T> z, Complex<T> w) {
  const bool is_real = z.imaginary == 0 && w.imaginary == 0;
  if (is_zero(w) || (z.real == 1 && z.imaginary == 0)) return {1, 0};
  if (is_real && z.real == 0 && w.real > 0) return {0, 0};
  if (is_real && z.real == op::infinity<T>() && w.real == w.real) return {pow(z.real, w.real), 0};
  const T radius = op::absolute(z), angle = atan2(z.imaginary, z.real);
  const T size = pow(radius, w.real) * exp(-w.imaginary * angle);
  const T turn = w.real * angle + w.imaginary * log(radius);
  return {size * cos(turn), size * sin(turn)};
}
