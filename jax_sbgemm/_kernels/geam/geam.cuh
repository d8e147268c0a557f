// The kernel for alpha * A + beta * C, where each operand has its axes in an order of its own.
//
// A block copies both tiles in as they lie, adds them into D's tile, and copies that out.

#include "tile.cuh"

constexpr int patches_down = tile_size<ROW> / plan::patch_rows;
constexpr int patches_across = tile_size<COLUMN> / plan::patch_columns;

struct Corner {
  int member, row, column;
};

// A few neighbouring rows and columns of a tile in a thread's registers, whichever way they lie.
template <class Operand>
class Patch {
 public:
  static constexpr int rows = plan::patch_rows, columns = plan::patch_columns;

  Patch() = default;

  INLINE Patch(const Tile<Operand>& tile, Corner corner) {
    if constexpr (Tile<Operand>::present) {
#pragma unroll
      for (int nth = 0; nth < vectors; ++nth) vector_[nth] = *place(tile, corner, nth);
    }
  }

  // A single number is read only once, which the compiler cannot see for the stores in between.
  INLINE void move(const Tile<Operand>& tile, Corner corner) {
    constexpr Layout layout = Operand::layout;
    if constexpr (layout.outer.size * layout.middle.size * layout.inner.size > 1) {
      *this = Patch(tile, corner);
    }
  }

  INLINE void write(const Tile<Operand>& tile, Corner corner) const {
#pragma unroll
    for (int nth = 0; nth < vectors; ++nth) *place(tile, corner, nth) = vector_[nth];
  }

  INLINE auto& at(int i, int j) {
    return vector_[i / height * across + j / width].element[i % height + j % width];
  }

 private:
  // Of one access. At least one of the two is 1.
  static constexpr int height = greatest(Operand::layout.vector_along(ROW, rows), 1);
  static constexpr int width = greatest(Operand::layout.vector_along(COLUMN, columns), 1);
  static constexpr int across = columns / width, vectors = rows / height * across;
  using Vector = Pack<typename Operand::Element, height * width>;

  static INLINE Vector* place(const Tile<Operand>& tile, Corner corner, int nth) {
    auto* member = tile.of_member(corner.member);
    auto* row = tile.template along<ROW>(member, corner.row, nth / across * height);
    auto* first = tile.template along<COLUMN>(row, corner.column, nth % across * width);
    return reinterpret_cast<Vector*>(first);
  }

  Vector vector_[vectors] = {};
};

template <class Scalar, class Operand>
INLINE plan::Accumulator term(Patch<Scalar>& scalars, Patch<Operand>& elements, int i, int j) {
  return Tile<Scalar>::scale(scalars.at(i, j), Tile<Operand>::number(elements.at(i, j)));
}

// Neighbouring threads follow a diagonal, which crosses the banks of shared memory both in a tile
// that lies by rows and in one that lies by columns. So neither needs padding.
INLINE Corner corner_of(u32 task) {
  constexpr u32 down = patches_down, across = patches_across;
  u32 column = task % across, row = (task / across + column * plan::slope) % down;
  return {int(task / (down * across)), int(row * plan::patch_rows),
          int(column * plan::patch_columns)};
}

KERNEL(plan::threads, plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  // A thread takes the same patch of member after member, so that it seldom has to find one.
  constexpr int patches = patches_down * patches_across;
  constexpr int abreast = least(greatest(plan::threads / patches, 1), tile_size<GROUP>);

  Position position = locate(arguments, block_index());
  Tile<plan::A> a(arguments, position, shared_memory());
  Tile<plan::Alpha> alpha(arguments, position, shared_memory());
  Tile<plan::C> c(arguments, position, shared_memory());
  Tile<plan::Beta> beta(arguments, position, shared_memory());
  Tile<plan::D> d(arguments, position, shared_memory());

  a.fetch();
  c.fetch();
  alpha.fetch();
  beta.fetch();
  commit_copies();
  await_copies<0>();
  synchronize_block();

  Patch alphas(alpha, Corner{});
  Patch betas(beta, Corner{});
#pragma unroll 2
  for (u32 task = thread_index(); task < abreast * patches; task += plan::threads) {
    Corner corner = corner_of(task);
#pragma unroll 8
    for (int nth = 0; nth < tile_size<GROUP>; nth += abreast, corner.member += abreast) {
      if (tile_size<GROUP> % abreast != 0 && corner.member >= tile_size<GROUP>) break;
      Patch as(a, corner);
      Patch cs(c, corner);
      alphas.move(alpha, corner);
      betas.move(beta, corner);
      Patch<plan::D> ds;
#pragma unroll
      for (int i = 0; i < ds.rows; ++i) {
#pragma unroll
        for (int j = 0; j < ds.columns; ++j) {
          auto sum = term(alphas, as, i, j);
          if constexpr (Tile<plan::C>::present) sum = sum + term(betas, cs, i, j);
          ds.at(i, j) = convert<plan::D::Element>(sum);
        }
      }
      ds.write(d, corner);
    }
  }

  synchronize_block();
  d.store();
}
