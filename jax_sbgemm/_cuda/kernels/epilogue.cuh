// alpha * sums + beta * C, rounded once into D's tile.
#pragma once

#include "fragment.cuh"

class Epilogue {
 public:
  INLINE Epilogue(const Arguments& arguments, const Position& position, char* memory)
      : alpha_(arguments, position, memory),
        beta_(arguments, position, memory),
        c_(arguments, position, memory),
        d_(arguments, position, memory) {}

  static constexpr bool has_inputs = Tile<plan::Alpha>::present || Tile<plan::C>::present;

  INLINE void fetch() const {
    alpha_.fetch();
    beta_.fetch();
    c_.fetch();
  }

  template <Deal columns>
  INLINE void write(const Sums<columns>& sums, int member) const {
    constexpr int width = least(plan::D::layout.vector_along(COLUMN), columns.run);
    if (sums.seat.depth != 0) return;
    plan::Accumulator alpha = alpha_.scalar(member), beta = beta_.scalar(member);
#pragma unroll
    for (int i = 0; i < plan::rows.count; ++i) {
      int row = dealt_index<plan::rows>(sums.seat.row, i);
#pragma unroll
      for (int j = 0; j < columns.count; j += width) {
        int column = dealt_index<columns>(sums.seat.column, j);
        if (!inside<ROW, plan::rows>(row) || !inside<COLUMN, columns>(column)) continue;
        Pack<C, width> c = read_c<width>(member, row, column);
        Pack<D, width> d;
#pragma unroll
        for (int nth = 0; nth < width; ++nth) {
          d.element[nth] = combine(alpha, sums.value[i][j + nth], beta, c.element[nth]);
        }
        *reinterpret_cast<Pack<D, width>*>(d_.at<ROW, COLUMN>(member, row, column)) = d;
      }
    }
  }

  INLINE void store() const { d_.store(); }

 private:
  using C = plan::C::Element;
  using D = plan::D::Element;

  template <int Axis, Deal deal>
  static INLINE bool inside(int index) {
    return deal.threads * deal.count == tile_size<Axis> || index < tile_size<Axis>;
  }

  template <int Width>
  INLINE auto read_c(int member, int row, int column) const {
    Pack<C, Width> c = {};
    if constexpr (plan::C::layout.vector_along(COLUMN) % Width == 0 && Tile<plan::C>::present) {
      c = *reinterpret_cast<Pack<C, Width>*>(c_.at<ROW, COLUMN>(member, row, column));
    } else if constexpr (Tile<plan::C>::present) {
#pragma unroll
      for (int nth = 0; nth < Width; ++nth) {
        c.element[nth] = *c_.at<ROW, COLUMN>(member, row, column + nth);
      }
    }
    return c;
  }

  static INLINE D combine(plan::Accumulator alpha, plan::Accumulator sum, plan::Accumulator beta,
                          C c) {
    if constexpr (Tile<plan::Alpha>::present) sum = scaled(alpha, sum);
    if constexpr (Tile<plan::Beta>::present) {
      sum = sum + scaled(beta, Tile<plan::C>::number(c));
    } else if constexpr (Tile<plan::C>::present) {
      sum = sum + Tile<plan::C>::number(c);
    }
    return convert<D>(sum);
  }

  Tile<plan::Alpha> alpha_;
  Tile<plan::Beta> beta_;
  Tile<plan::C> c_;
  Tile<plan::D> d_;
};
