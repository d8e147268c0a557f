// How a factor's elements split into limbs that the tensor cores multiply exactly.
//
// `split` takes a word's worth of k from a fragment, and gives that word of each limb.

// An integer's limbs are its bytes, as in limb_engine.cuh. Only a lone one needs its sign.
template <class T>
struct LimbsOf {
  using Limb = Either<same<T, i8>, i8, u8>;
  using Sum = u32;
  using Total = Either<sizeof(T) == 8, u64, u32>;
  static constexpr f32 scale = 1;
  static constexpr int count = sizeof(T), per_word = 4;

  template <class Fragment>
  static INLINE void split(const Fragment& fragment, int line, int k, u32 (&words)[count]) {
#pragma unroll
    for (int limb = 0; limb < count; ++limb) words[limb] = fragment.limbs(line, k, limb);
  }
};

// An f32 is the sum of three bf16s, each of which is at most 2^-8 of the one before. A word holds
// two numbers, or the two parts of one.
template <class T>
  requires same<T, f32> || same<T, c64>
struct LimbsOf<T> {
  using Limb = bf16;
  using Sum = f32;
  using Total = f32;
  static constexpr int count = 3, per_word = 8 / sizeof(T);
  // It lifts the last bit of the least f32 to that of the least bf16, so that every split is exact.
  static constexpr f32 scale = 0x1p16f;

  template <class Fragment>
  static INLINE void split(const Fragment& fragment, int line, int k, u32 (&words)[count]) {
    f32 low, high;
    if constexpr (is_complex<T>) {
      const T number = fragment.number(line, k);
      low = number.real * scale, high = number.imaginary * scale;
    } else {
      low = fragment.number(line, k) * scale, high = fragment.number(line, k + 1) * scale;
    }
#pragma unroll
    for (u32& word : words) {
      word = round_to_bf16s(low, high);
      low -= bit_cast<f32>(word << 16);
      high -= bit_cast<f32>(word & 0xffff0000);
    }
  }
};
