// The pipelined kernel, for products with a long K or a sum over the batch.
//
// A block keeps one tile of D in registers while k-tiles of A and B stream through a ring of
// stages. Where D's tile is too small to employ the block, `k_slices` groups of threads share each
// k-tile (sliced-K). Where the tiles are too few to employ the GPU, several blocks share the
// k-tiles (split-K), and a second launch adds their results. Every sum has a fixed order.
//
// With consumers, the first `plan::threads` are producers, and do no products. Both roles run the
// same loops, so they meet at the same barriers.

#include "epilogue.cuh"

constexpr u32 threads_per_slice = separate_members * Engine::threads_per_matrix;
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

// A persistent block takes one tile of D in every so many. It has no split, so SPLIT counts those.
INLINE u32 count_splits(const Arguments& arguments) {
  return plan::is_persistent ? 1 : extent<SPLIT>(arguments);
}

// The ring of stages, for one k-tile in every `count_splits`. Its copies run `lead` k-tiles ahead,
// and on into a persistent block's next tile of D.
template <Role role>
class Ring {
 public:
  INLINE Ring(const Arguments& arguments, const Position& position, u32 tile)
      : position_(position), tile_(tile), k_tile_(position.tile[SPLIT]) {
#pragma unroll 1
    for (int stage = 0; stage < lead; ++stage) prefetch(arguments);
  }

  INLINE void prefetch(const Arguments& arguments) {
    if constexpr (!role.copies) return;
    const u32 k_tiles = position_.count_tiles(arguments, plan::LoopAxes{});
    if (plan::is_persistent && k_tile_ == k_tiles) {
      tile_ += extent<SPLIT>(arguments);
      if (tile_ < position_.count_tiles(arguments, plan::GridAxes{})) {
        position_ = locate(arguments, tile_), k_tile_ = 0;
      }
    }
    if (k_tile_ < k_tiles) Stage(arguments, position_, k_tile_, free_slot_).fetch(arguments);
    commit_copies();
    k_tile_ += count_splits(arguments);
    free_slot_ = after(free_slot_);
  }

  // Returns the slot of the next k-tile, once this thread's copies have landed in it.
  INLINE int await() {
    if constexpr (role.copies) await_copies<lead - 1>();
    return slot_ = after(slot_);
  }

 private:
  static INLINE int after(int slot) { return slot + 1 < plan::stages ? slot + 1 : 0; }

  Position position_;
  u32 tile_, k_tile_;
  int slot_ = -1, free_slot_ = 0;
};

// A thread's part in the block's products.
struct Task {
  template <Role role>
  static INLINE Task of_thread() {
    const u32 thread = thread_index() - (role.copies ? 0 : plan::threads);
    const u32 own = thread % threads_per_slice, size = Engine::threads_per_matrix;
    if (plan::members_interleave) {
      return {thread / threads_per_slice, own % separate_members, own / separate_members};
    }
    return {thread / threads_per_slice, own / size, own % size};
  }

  INLINE bool is_employed() const {
    constexpr int threads = plan::consumers ? plan::consumers : plan::threads;
    return plan::k_slices * threads_per_slice == threads || slice < plan::k_slices;
  }

  u32 slice, member, rank;
};

// Returns a thread's sums over the block's k-tiles.
template <class AnyEngine, class... Follower, Role role>
INLINE auto sum_k_tiles(const Arguments& arguments, const Position& position, Ring<role>& ring,
                        Task task) {
  // Such an engine's products run on, and may still be `lag` stages behind the block.
  constexpr bool uses_wgmma = requires(AnyEngine engine) { engine.template drain<role>(); };
  AnyEngine engine(task.rank);
  const u32 k_tiles = position.count_tiles(arguments, plan::LoopAxes{});
#pragma unroll 1
  for (u32 k_tile = position.tile[SPLIT]; k_tile < k_tiles; k_tile += count_splits(arguments)) {
    const int slot = ring.await();
    if constexpr (uses_wgmma) publish_to_wgmma();
    synchronize_block();
    ring.prefetch(arguments);
    Stage stage(arguments, position, k_tile, slot);
    if constexpr (uses_wgmma) {
      engine.template advance<role>(stage.tile<plan::A>(arguments), stage.tile<plan::B>(arguments),
                                    position.count<ROW>(arguments));
    } else if (role.multiplies && task.is_employed()) {
      stage.multiply(arguments, engine, task.slice, task.member);
    }
    (follow(Follower(arguments, k_tile, stage.shared_tile(arguments))), ...);
  }
  if constexpr (uses_wgmma) engine.template drain<role>();
  // From here on the epilogue may reuse their memory.
  synchronize_block();
  return engine.finish();
}

// Sums past the problem's edge do not count, as they may be of a neighbour's elements.
template <class Sums>
INLINE bool are_finite(const Arguments& arguments, const Position& position, const Sums& sums) {
  const int rows = position.count<ROW>(arguments) - sums.coordinate.row * plan::rows.run;
  const int columns =
      position.count<COLUMN>(arguments) - sums.coordinate.column * Sums::columns.run;
  auto are_all = [&](bool only_inside) {
    plan::Accumulator zeros[2] = {};
#pragma unroll
    for (int nth = 0; nth < plan::rows.share * Sums::columns.share; ++nth) {
      const int i = nth % plan::rows.share, j = nth / plan::rows.share;
      bool inside = index_offset<plan::rows>(i) < rows && index_offset<Sums::columns>(j) < columns;
      if (inside || !only_inside) multiply_add(zeros[nth % 2], sums.value[i][j], {});
    }
    return is_zero(zeros[0] + zeros[1]);
  };
  return are_all(false) || are_all(true);
}

// `Partial` and `AnyEngine` are parameters, so that a branch which does not apply is not compiled.
template <class... Follower, Role role, class Partial = plan::Partial, class AnyEngine = Engine>
INLINE void run_tile(const Arguments& arguments, const Position& position, u32 tile,
                     Ring<role>& ring) {
  const Task task = Task::of_thread<role>();
  auto sums = sum_k_tiles<AnyEngine, Follower...>(arguments, position, ring, task);
  if constexpr (requires { sizeof(typename AnyEngine::Fallback); }) {
    if (synchronize_block_or(role.multiplies && !are_finite(arguments, position, sums))) {
      if constexpr (role.copies) await_copies<0>();
      synchronize_block();
      ring = Ring<role>(arguments, position, tile);
      sums = sum_k_tiles<typename AnyEngine::Fallback>(arguments, position, ring, task);
    }
  }
  if constexpr (plan::k_slices > 1) add_k_slices(sums);
  const bool has_sums = role.multiplies && task.slice == 0;
  if constexpr (Tile<Partial>::present) {
    if (position.is_partial)
      return write_out<Partial>(arguments, position, sums, has_sums, task.member);
  }
  write_out<plan::D>(arguments, position, sums, has_sums, task.member);
}

template <Role role, class... Follower>
INLINE void run(const Arguments& arguments, const Position& position) {
  const u32 k_tile = position.tile[SPLIT];
  if (k_tile < position.count_tiles(arguments, plan::LoopAxes{})) {
    (Follower(arguments, k_tile).fetch(), ...);
  }
  Ring<role> ring(arguments, position, block_index());
  if constexpr (plan::is_persistent) {
    const u32 tiles = position.count_tiles(arguments, plan::GridAxes{});
#pragma unroll 1
    for (u32 tile = block_index(); tile < tiles; tile += extent<SPLIT>(arguments)) {
      run_tile(arguments, locate(arguments, tile), tile, ring);
    }
  } else {
    run_tile<Follower...>(arguments, position, block_index(), ring);
  }
}
