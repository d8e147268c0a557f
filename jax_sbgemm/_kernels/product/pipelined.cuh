// The pipelined kernel, for products with a long K or a sum over the batch.
//
// A block keeps one tile of D in registers while k-tiles of A and B stream through a ring of
// stages. Where D's tile is too small to employ the block, `k_slices` groups of threads share each
// k-tile (sliced-K). Where the tiles are too few to employ the GPU, several blocks share the
// k-tiles (split-K), and a second launch adds their results. Every sum has a fixed order.

#include "epilogue.cuh"

constexpr u32 threads_per_slice = separate_members * Engine::threads_per_matrix;
// An engine that reads the tiles itself runs on, and may still be `lag` stages behind the block.
constexpr bool is_asynchronous = plan::A::layout.swizzled;
constexpr int lead = plan::stages - 1 - plan::lag;

struct Stage {
  INLINE Stage(const Arguments& arguments, Position position, u32 k_tile, int slot) : slot(slot) {
    position.move(arguments, k_tile, plan::LoopAxes{});
    this->position = position;
  }

  template <class Operand>
  INLINE Tile<Operand> tile(const Arguments& arguments) const {
    return {arguments, position, shared_memory() + slot * plan::stage_bytes};
  }

  INLINE void fetch(const Arguments& arguments) const {
    tile<plan::A>(arguments).fetch();
    tile<plan::B>(arguments).fetch();
    tile<plan::Weight>(arguments).fetch();
  }

  INLINE void* shared_tile(const Arguments& arguments) const {
    return plan::A::layout.for_follower ? tile<plan::A>(arguments).start()
                                        : tile<plan::B>(arguments).start();
  }

  // Ragged rows often fill little of a tile. Then fewer steps will do, or half of a thread's rows.
  template <int Share = plan::rows.share, class Engine>
  INLINE void multiply(const Arguments& arguments, Engine& engine, u32 slice, int kept) const {
    constexpr bool can_halve =
        plan::merged_axis != ROW && Share % (2 * greatest(plan::rows.run, 2)) == 0;
    if constexpr (plan::ragged_axis == ROW && can_halve) {
      if (position.count<ROW>(arguments) <= plan::rows.threads * Share / 2) {
        return multiply<Share / 2>(arguments, engine, slice, kept);
      }
    } else if constexpr (plan::ragged_axis == K && plan::unroll > 1) {
      if (position.count<K>(arguments) < tile_size<K>) {
        return take_steps<Share, 1>(arguments, engine, slice, kept);
      }
    }
    take_steps<Share, plan::unroll>(arguments, engine, slice, kept);
  }

  template <int Share, int Unroll, class Engine>
  INLINE void take_steps(const Arguments& arguments, Engine& engine, u32 slice, int kept) const {
    constexpr int k_span = plan::k_layout.span();
    constexpr u32 steps = ceil_divide(tile_size<K>, k_span);
    constexpr u32 stage_steps = steps * (plan::group_is_summed ? tile_size<GROUP> : 1);
    auto tile_of_a = tile<plan::A>(arguments);
    auto tile_of_b = tile<plan::B>(arguments);
    int members = position.count<GROUP>(arguments);
    // The last stage may hold less of K. Where that is known when compiling, one test in
    // the unrolled loop is enough to stop there.
    u32 needed =
        plan::group_is_summed ? stage_steps : ceil_divide(position.count<K>(arguments), k_span);
    constexpr bool knows_tail = !plan::group_is_summed && known_extent<K> != unknown;
    constexpr int tail = knows_tail ? known_extent<K> % tile_size<K> : 0;
    constexpr u32 early_end = ceil_divide(tail, k_span * plan::k_slices) % Unroll;
#pragma unroll 1
    for (u32 first = 0; first < needed; first += Unroll * plan::k_slices) {
#pragma unroll
      for (u32 nth = 0; nth < Unroll; ++nth) {
        if (nth > 0 && nth == early_end && first + nth * plan::k_slices >= needed) break;
        u32 stage_step = first + nth * plan::k_slices + (plan::k_slices > 1 ? slice : 0);
        int member = plan::group_is_summed ? stage_step / steps : kept;
        if (stage_steps % (Unroll * plan::k_slices) != 0 && stage_step >= stage_steps) break;
        // A zero-filled member would turn an Inf in a shared operand into NaN.
        if (plan::group_is_summed && member >= members) break;
        int step = plan::group_is_summed ? stage_step % steps : stage_step;
        FragmentOfA a(tile_of_a, member, engine.coordinate(), step);
        FragmentOfB b(tile_of_b, member, engine.coordinate(), step);
        if constexpr (Tile<plan::Weight>::present) {
          auto weights = tile<plan::Weight>(arguments);
          plan::Accumulator weight = weights.number(*weights.of_member(member));
          if (!is_zero(weight)) engine.template multiply<Share, true>(a, b, weight);
        } else {
          engine.template multiply<Share>(a, b);
        }
      }
    }
  }

  Position position;
  int slot;
};

// Leaves the total in slice 0.
template <class Sums>
INLINE void add_k_slices(Sums& sums) {
  constexpr int columns = Sums::columns.share, count = plan::rows.share * columns;
  constexpr u32 pitch = plan::k_slices / 2 * threads_per_slice;
  auto* mailbox = reinterpret_cast<plan::Accumulator*>(shared_memory());
  u32 thread = thread_index();
#pragma unroll 1
  for (u32 half = pitch; half >= threads_per_slice; half /= 2) {
    if (thread >= half && thread < 2 * half) {
#pragma unroll
      for (int nth = 0; nth < count; ++nth) {
        mailbox[nth * pitch + thread - half] = sums.value[nth / columns][nth % columns];
      }
    }
    synchronize_block();
    if (thread < half) {
#pragma unroll
      for (int nth = 0; nth < count; ++nth) {
        auto& sum = sums.value[nth / columns][nth % columns];
        sum = sum + mailbox[nth * pitch + thread];
      }
    }
    synchronize_block();
  }
}

// The follower's own factor is the same for every k-tile, so it was fetched before the first.
template <class Follower>
INLINE void follow(const Follower& k_tile) {
  if constexpr (Follower::has_own_inputs) {
    k_tile.fetch_inputs();
    commit_copies();
    await_copies<0>();
    synchronize_block();
  }
  k_tile.multiply();
  synchronize_block();
  k_tile.store();
}

template <class Result, class Sums>
INLINE void write_out(const Arguments& arguments, const Position& position, const Sums& sums,
                      bool has_sums, int member) {
  Epilogue<Result> epilogue(arguments, position, shared_memory());
  if constexpr (Epilogue<Result>::has_inputs) {
    epilogue.fetch();
    commit_copies();
    await_copies<0>();
    synchronize_block();
  }
  if (has_sums) epilogue.write(sums, member);
  synchronize_block();
  epilogue.store();
}

INLINE int next_slot(int slot) { return slot + 1 < plan::stages ? slot + 1 : 0; }

// `Partial` and `AnyEngine` are parameters, so that a branch which does not apply is not compiled.
template <class... Follower, class Partial = plan::Partial, class AnyEngine = Engine>
INLINE void run(const Arguments& arguments, const Position& position) {
  u32 slice = thread_index() / threads_per_slice, task = thread_index() % threads_per_slice;
  bool employed = plan::k_slices * threads_per_slice == plan::threads || slice < plan::k_slices;
  int member =
      plan::members_interleave ? task % separate_members : task / Engine::threads_per_matrix;
  AnyEngine engine(plan::members_interleave ? task / separate_members
                                            : task % Engine::threads_per_matrix);

  // This block takes one k-tile in every `splits`.
  u32 k_tiles = position.count_tiles(arguments, plan::LoopAxes{});
  u32 splits = extent<SPLIT>(arguments);
  u32 ahead = position.tile[SPLIT];
  auto prefetch = [&](int slot) {
    if (ahead < k_tiles) Stage(arguments, position, ahead, slot).fetch(arguments);
    commit_copies();
    ahead += splits;
  };

  if (ahead < k_tiles) (Follower(arguments, ahead).fetch(), ...);
#pragma unroll 1
  for (int slot = 0; slot < lead; ++slot) prefetch(slot);
  int slot = 0, free_slot = lead;
#pragma unroll 1
  for (u32 k_tile = position.tile[SPLIT]; k_tile < k_tiles; k_tile += splits) {
    await_copies<lead - 1>();
    if constexpr (is_asynchronous) engine.publish();
    synchronize_block();
    prefetch(free_slot);
    Stage stage(arguments, position, k_tile, slot);
    if constexpr (is_asynchronous) {
      engine.start(stage.tile<plan::A>(arguments), stage.tile<plan::B>(arguments),
                   position.count<ROW>(arguments));
      engine.template await<plan::lag>();
    } else if (employed) {
      stage.multiply(arguments, engine, slice, member);
    }
    (follow(Follower(arguments, k_tile, stage.shared_tile(arguments))), ...);
    free_slot = plan::lag == 0 ? slot : next_slot(free_slot);
    slot = next_slot(slot);
  }
  if constexpr (is_asynchronous) engine.template await<0>();

  // From here on the stages' memory is reused.
  synchronize_block();
  auto sums = engine.finish();
  if constexpr (plan::k_slices > 1) add_k_slices(sums);
  if constexpr (Tile<Partial>::present) {
    if (position.is_partial)
      return write_out<Partial>(arguments, position, sums, slice == 0, member);
  }
  write_out<plan::D>(arguments, position, sums, slice == 0, member);
}
