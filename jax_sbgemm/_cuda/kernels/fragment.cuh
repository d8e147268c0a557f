// A thread's share of one step through a tile of A or B, in registers.

#include "tile.cuh"

// Which indices a thread is dealt: see `Deal`.
struct Seat {
  int row, column, depth;
};

// `Line` is ROW for A and COLUMN for B. Lines past the tile repeat its last ones, and their
// results are dropped. Depths past it are zero.
template <class Operand, int Line, Deal lines>
class Fragment {
 public:
  using T = typename Operand::Element;

  INLINE Fragment(const Tile<Operand>& tile, int member, Seat seat, int step) {
    int first_line = (Line == ROW ? seat.row : seat.column) * lines.run;
    int first_depth = step * depth_span + seat.depth * depths.run;
#pragma unroll
    for (int i = 0; i < lines.count; i += line_vector) {
      int line = dealt_offset<lines>(i);
      if ((lines.threads - 1) * lines.run + line >= dealt_size<Line>) {
        line = least(line, dealt_size<Line> - line_vector - first_line);
      }
      T* start = tile.template along<Line>(tile.of_member(member), first_line, line);
#pragma unroll
      for (int k = 0; k < depths.count; k += depth_vector) {
        int depth = dealt_offset<depths>(k);
        bool inside = tile_size<DEPTH> % depth_span == 0 || first_depth + depth < tile_size<DEPTH>;
        vectors_[i / line_vector][k / depth_vector] =
            inside ? load(tile.template along<DEPTH>(start, first_depth, depth)) : Words{};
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
    return vectors_[i / line_vector][k / depth_vector].element[offset(i, k, byte) / 4];
  }

  // The 16-bit elements at depths k and k + 1, in one word.
  INLINE u32 halves(int i, int k) const {
    if constexpr (depth_vector > 1) return word(i, k, 0);
    return permute_bytes(word(i, k, 0), word(i, k + 1, 0), place(i, k, 0) ? 0x7632 : 0x5410);
  }

  // Byte `limb` of the elements at depths k to k + 3, in one word.
  INLINE u32 limbs(int i, int k, int limb) const {
    if constexpr (size == 1 && depth_vector >= 4) return word(i, k, 0);
    u32 at = place(i, k, limb);
    if constexpr (size <= 2 && depth_vector > 1) {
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
  static constexpr Deal depths = plan::depths;
  static constexpr int size = sizeof(T);
  static constexpr int depth_span = depths.span();
  static constexpr int line_vector = Operand::layout.vector_along(Line, lines.run);
  static constexpr int depth_vector = Operand::layout.vector_along(DEPTH, depths.run);
  static constexpr int vector_bytes = line_vector * depth_vector * size;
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
    return (i % line_vector + k % depth_vector) * size + byte;
  }
  static INLINE int place(int i, int k, int byte) { return offset(i, k, byte) % 4; }

  Words vectors_[lines.count / line_vector][depths.count / depth_vector];
};

using FragmentOfA = Fragment<plan::A, ROW, plan::rows>;
using FragmentOfB = Fragment<plan::B, COLUMN, plan::columns>;

// A thread's finished sums. Their columns are dealt as `dealt_columns`.
template <Deal dealt_columns>
struct Sums {
  static constexpr Deal columns = dealt_columns;
  plan::Accumulator value[plan::rows.count][columns.count];
  Seat seat;  // Of the threads that share a sum, the one at depth 0 writes it.
};
