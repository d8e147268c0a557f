// A thread's share of one step through a tile of A or B, in registers.

#include "tile.cuh"

// A thread's place in the `ThreadLayout` of each axis.
struct Coordinate {
  int row, column, k;
};

// `Line` is ROW for A and COLUMN for B. Lines past the tile repeat its last ones, and their
// results are dropped. Past its k, elements are zero.
template <class Operand, int Line, ThreadLayout lines, ThreadLayout k_layout = plan::k_layout>
class Fragment {
 public:
  using T = typename Operand::Element;

  INLINE Fragment(const Tile<Operand>& tile, int member, Coordinate coordinate, int step) {
    int first_line = (Line == ROW ? coordinate.row : coordinate.column) * lines.run;
    int first_k = step * k_span + coordinate.k * k_layout.run;
#pragma unroll
    for (int i = 0; i < lines.share; i += line_vector) {
      int line = index_offset<lines>(i);
      if ((lines.threads - 1) * lines.run + line >= merged_size<Line>) {
        line = least(line, merged_size<Line> - line_vector - first_line);
      }
      T* start = tile.template along<Line>(tile.of_member(member), first_line, line);
#pragma unroll
      for (int k = 0; k < k_layout.share; k += k_vector) {
        int k_offset = index_offset<k_layout>(k);
        bool inside = tile_size<K> % k_span == 0 || first_k + k_offset < tile_size<K>;
        vectors_[i / line_vector][k / k_vector] =
            inside ? load(tile.template along<K>(start, first_k, k_offset)) : Words{};
      }
    }
  }

  INLINE plan::Accumulator number(int i, int k) const {
    T element;
    if constexpr (size == 1) {
      element = bit_cast<T>(static_cast<u8>(word(i, k, 0) >> 8 * place(i, k, 0)));
    } else if constexpr (size == 2) {
      element = bit_cast<T>(static_cast<u16>(word(i, k, 0) >> 8 * place(i, k, 0)));
    } else {
      Pack<u32, size / 4> words;
#pragma unroll
      for (int nth = 0; nth < size / 4; ++nth) words.element[nth] = word(i, k, 4 * nth);
      element = bit_cast<T>(words);
    }
    return Tile<Operand>::number(element);
  }

  // The word that holds one byte of an element.
  INLINE u32 word(int i, int k, int byte) const {
    return vectors_[i / line_vector][k / k_vector].element[offset(i, k, byte) / 4];
  }

  // The 16-bit elements at k and k + 1, in one word.
  INLINE u32 halves(int i, int k) const {
    if constexpr (k_vector > 1) return word(i, k, 0);
    return permute_bytes(word(i, k, 0), word(i, k + 1, 0), place(i, k, 0) ? 0x7632 : 0x5410);
  }

  // Byte `limb` of the elements at k to k + 3, in one word.
  INLINE u32 limbs(int i, int k, int limb) const {
    if constexpr (size == 1 && k_vector >= 4) return word(i, k, 0);
    u32 at = place(i, k, limb);
    if constexpr (size <= 2 && k_vector > 1) {
      u32 pair = at | (at + size) << 4;
      return permute_bytes(word(i, k, limb), word(i, k + 2, limb), pair | (pair + 0x44) << 8);
    }
    // Half of a 4 x 4 byte transpose, whose first two steps the neighbouring byte shares.
    u32 interleave = at < 2 ? 0x5140 : 0x7362;
    u32 low = permute_bytes(word(i, k, limb), word(i, k + 1, limb), interleave);
    u32 high = permute_bytes(word(i, k + 2, limb), word(i, k + 3, limb), interleave);
    return permute_bytes(low, high, at % 2 ? 0x7632 : 0x5410);
  }

 private:
  static constexpr int size = sizeof(T);
  static constexpr int k_span = k_layout.span();
  static constexpr int line_vector = Operand::layout.vector_along(Line, lines.run);
  static constexpr int k_vector = Operand::layout.vector_along(K, k_layout.run);
  static constexpr int vector_bytes = line_vector * k_vector * size;
  using Words = Pack<u32, ceil_divide(vector_bytes, 4)>;

  static INLINE Words load(const T* from) {
    if constexpr (vector_bytes == 1) {
      return {*reinterpret_cast<const u8*>(from)};
    } else if constexpr (vector_bytes == 2) {
      return {*reinterpret_cast<const u16*>(from)};
    } else {
      return *reinterpret_cast<const Words*>(from);
    }
  }

  static INLINE int offset(int i, int k, int byte) {
    return (i % line_vector + k % k_vector) * size + byte;
  }
  static INLINE int place(int i, int k, int byte) { return offset(i, k, byte) % 4; }

  Words vectors_[lines.share / line_vector][k_layout.share / k_vector];
};

using FragmentOfA = Fragment<plan::A, ROW, plan::rows>;
using FragmentOfB = Fragment<plan::B, COLUMN, plan::columns>;

// A thread's finished sums. Their columns are laid out as `column_layout`.
template <ThreadLayout column_layout>
struct Sums {
  static constexpr ThreadLayout columns = column_layout;
  plan::Accumulator value[plan::rows.share][columns.share];
  Coordinate coordinate;  // Of the threads that share a sum, the one at k = 0 writes it.
};
