// Multiplies limbs with Hopper's wgmma, whatever the factors' layouts and alignment.
//
// A k-tile of B is split into shared memory, while the one before is multiplied. A consumer warp
// has 16 rows, and splits those of A in its registers. A warp can do nothing else while it issues
// wgmmas, so two warpgroups take turns at the tensor cores. Between two barriers:
//
//   producers        | copy k-tile t + lead |
//   first consumers  | multiply t - 1     | split half of B | split A |
//   second consumers | split half of B    | multiply t - 1  | split A |
//
// Wide integers keep the consumers busy with their many places, so the producers split their B.
//
// A product of limbs p and q belongs to place p + q. Places past the last limb are dropped. An
// integer does not have them, and those of an f32 come to 2^-23 of a term at most.
//
// The tensor cores round their sums towards zero, which would add up over a long K. So they sum one
// k-tile, the smallest place first, and the totals take that with an ordinary addition.

#include <wgmma.cuh>

#include "double_engine.cuh"
#include "limbs.cuh"

template <class T>
class SplittingEngineOf : public WarpTile {
  using Limbs = LimbsOf<T>;
  using Sum = Limbs::Sum;
  using Total = Limbs::Total;
  static constexpr int limbs = Limbs::count;
  static constexpr bool is_split_float = same<Sum, f32>;

 public:
  // For a tile with a sum that is not finite. Inf has no limbs, and scaled ones overflow early.
  using Fallback = Either<is_split_float, DoubleEngine, void>;

  // The shuffles show the compiler that a warp's lanes agree. They also hide that the first turn is
  // 0, since ptxas has been seen to work out the last turn wrongly where it knows K.
  INLINE explicit SplittingEngineOf(u32 rank)
      : WarpTile(rank),
        rank_(rank),
        is_second_(shuffle<32>(rank / 128 % 2, 0)),
        turn_(shuffle<32>(rank % 2, 0)) {}

  template <Role role>
  INLINE void advance(const Tile<plan::A>& a, const Tile<plan::B>& b, u32) {
    if constexpr (role.copies) {
      if constexpr (plan::producers_split) split_b<plan::threads>(b, thread_index());
    } else {
      const bool splits_first = !plan::producers_split && is_second_;
      if (splits_first) split_b<threads_per_matrix>(b, rank_);
      if (has_limbs_) multiply();
      if (!plan::producers_split && !splits_first) split_b<threads_per_matrix>(b, rank_);
      split_a(a);
    }
    turn_ ^= 1, has_limbs_ = true;
  }

  template <Role role>
  INLINE void drain() {
    publish_to_wgmma();
    synchronize_block();
    if (role.multiplies && has_limbs_) multiply();
  }

  INLINE Sums<result_columns> finish() const {
    return collect([&](int, int j, int nth) {
      constexpr f32 unscale = is_split_float ? 1 / (Limbs::scale * Limbs::scale) : 1;
      if constexpr (is_complex<T>) {
        return T{totals_[8 * j + nth] * unscale, totals_[8 * j + 4 + nth] * unscale};
      } else {
        return is_split_float ? Total(totals_[4 * j + nth] * unscale) : totals_[4 * j + nth];
      }
    });
  }

 private:
  static constexpr int steps = tile_size<K> / plan::k_layout.span(), chunks = 2 * steps;
  // A complex column is two real ones, and eight real parts take turns with eight imaginary ones.
  static constexpr int parts = is_complex<T> ? 2 : 1;
  static constexpr int lines = parts * tile_size<COLUMN>, count = lines / 2;
  using Chunk = Pack<u32, 4>;

  // B's limbs follow the stages, for two k-tiles in turn: by limb, chunk of k, and line.
  static INLINE Chunk* limbs_of_b(u32 turn) {
    auto* first = reinterpret_cast<Chunk*>(shared_memory() + plan::stages * plan::stage_bytes);
    return first + turn * (limbs * chunks * lines);
  }

  INLINE void split_a(const Tile<plan::A>& tile) {
    constexpr ThreadLayout whole_k = {4, tile_size<K> / 4, Limbs::per_word};
    const Fragment<plan::A, ROW, plan::rows, whole_k> fragment(tile, 0, coordinate(), 0);
#pragma unroll
    for (int nth = 0; nth < 4 * steps; ++nth) {
      u32 words[limbs];
      Limbs::split(fragment, nth % 2, nth / 2 * Limbs::per_word, words);
#pragma unroll
      for (int limb = 0; limb < limbs; ++limb) a_[nth / 4][limb][nth % 4] = words[limb];
    }
  }

  // A thread takes a run of columns, for one chunk. Eight neighbours then write eight lines in a
  // row, so the columns are in the order that `collect` expects.
  template <int Threads>
  INLINE void split_b(const Tile<plan::B>& tile, u32 thread) const {
    constexpr int run = plan::columns.run, runs = tile_size<COLUMN> / run, tasks = runs * chunks;
    constexpr int k_run = 4 * Limbs::per_word;
    using Patch =
        Fragment<plan::B, COLUMN, ThreadLayout{runs, run, run}, ThreadLayout{1, k_run, k_run}>;
#pragma unroll
    for (int first = 0; first < tasks; first += Threads) {
      const u32 task = first + thread, column = task % runs, chunk = task / runs;
      if (first + Threads > tasks && task >= tasks) break;
      const Patch patch(tile, 0, {0, int(column), 0}, chunk);
      Chunk* to = limbs_of_b(turn_) + chunk * lines + column / 8 * 8 * run * parts + column % 8;
#pragma unroll
      for (int i = 0; i < run; ++i) write_limbs(patch, i, to + 8 * i * parts);
    }
  }

  template <class Patch>
  static INLINE void write_limbs(const Patch& patch, int column, Chunk* to) {
    u32 words[4][limbs];
#pragma unroll
    for (int nth = 0; nth < 4; ++nth)
      Limbs::split(patch, column, nth * Limbs::per_word, words[nth]);
#pragma unroll
    for (int limb = 0; limb < limbs; ++limb) {
      // A's (re, im) meets (re, -im) for the real part, and (im, re) for the imaginary.
      Chunk real, imaginary;
#pragma unroll
      for (int nth = 0; nth < 4; ++nth) {
        real.element[nth] = words[nth][limb] ^ (is_complex<T> ? 1u << 31 : 0);
        imaginary.element[nth] = rotate_left(words[nth][limb], 16);
      }
      to[limb * chunks * lines] = real;
      if constexpr (is_complex<T>) to[limb * chunks * lines + 8] = imaginary;
    }
  }

  INLINE void multiply() {
    if constexpr (is_split_float) {
      add_up(1, [&] {
        start_place<false>(2, sums_);
        start_place<true>(1, sums_);
        start_place<true>(0, sums_);
      });
    } else {
      // The lowest place needs no shift, so it can go straight to totals of its own type.
      constexpr int lowest = same<Sum, Total>;
#pragma unroll
      for (int place = limbs - 1; place >= least(lowest, limbs - 1); --place) {
        add_up(place < lowest ? 0 : Total(1ull << 8 * place), [&] {
          if (place >= lowest) start_place<false>(place, sums_);
          if constexpr (lowest) {
            if (place == limbs - 1) start_place<true>(0, totals_);
          }
        });
      }
    }
  }

  template <class Start>
  INLINE void add_up(Total weight, Start start) {
    pin_registers();
    begin_wgmmas();
    start();
    commit_wgmmas();
    await_wgmmas<0>();
    pin_registers();
#pragma unroll
    for (int nth = 0; nth < count * (limbs > 1); ++nth) totals_[nth] += sums_[nth] * weight;
  }

  // Its descriptor has where B starts, and the steps to its next chunk of k and to its next 8
  // lines. All are in chunks.
  template <bool Adds>
  INLINE void start_place(int place, Sum (&sums)[count]) {
    const u32 start = shared_address(limbs_of_b(turn_ ^ 1)) / sizeof(Chunk);
#pragma unroll
    for (int nth = 0; nth < (place + 1) * steps; ++nth) {
      const int limb = nth / steps, step = nth % steps;
      const u32 chunk = start + ((place - limb) * chunks + 2 * step) * lines;
      const u64 b = u64{8} << 32 | (chunk + (lines << 16));
      if (nth == 0) wgmma<Adds>(typename Limbs::Limb{}, sums, a_[step][limb], b);
      if (nth > 0) wgmma<true>(typename Limbs::Limb{}, sums, a_[step][limb], b);
    }
  }

  INLINE void pin_registers() {
#pragma unroll
    for (int nth = 0; nth < count; ++nth) {
      if constexpr (limbs > 1) pin(sums_[nth]);
      if constexpr (same<Sum, Total> && !is_split_float) pin(totals_[nth]);
    }
#pragma unroll
    for (int nth = 0; nth < 4 * limbs * steps; ++nth) {
      pin(a_[nth / 4 / limbs][nth / 4 % limbs][nth % 4]);
    }
  }

  u32 rank_, is_second_, turn_;
  bool has_limbs_ = false;
  u32 a_[steps][limbs][4] = {};
  Sum sums_[count] = {};
  Total totals_[count] = {};
};

using SplittingEngine = SplittingEngineOf<plan::A::Element>;
