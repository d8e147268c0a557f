// The element types. NVRTC has no standard headers, so the few traits in use stand here too.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 {
  u16 bits;
};

struct bf16 {
  u16 bits;
};

template <class Real>
struct alignas(2 * sizeof(Real)) Complex {
  Real real, imaginary;
};
using c64 = Complex<f32>;
using c128 = Complex<f64>;

// Neighbouring elements that one instruction moves.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Pack {
  T element[Count];
};

template <class T, class U>
constexpr bool same = false;
template <class T>
constexpr bool same<T, T> = true;

template <bool IsFirst, class First, class Second>
struct Choice {
  using Type = First;
};
template <class First, class Second>
struct Choice<false, First, Second> {
  using Type = Second;
};
template <bool IsFirst, class First, class Second>
using Either = Choice<IsFirst, First, Second>::Type;

template <class T>
constexpr bool is_float = same<T, f32> || same<T, f64>;

template <class T>
constexpr bool is_complex = same<T, c64> || same<T, c128>;

template <class T>
constexpr bool is_signed_integer = same<T, i8> || same<T, i16> || same<T, i32> || same<T, i64>;
