// The small-matrix kernel, for products whose whole K fits in shared memory.
//
// A block copies a group of matrices in, multiplies them there, and copies the results out.
// Nothing overlaps within a block: its neighbours on the SM keep the memory busy.
// A task is one thread's share of one matrix.

#include "epilogue.cuh"

constexpr u32 group = separate_members;
constexpr int steps = ceil_divide(tile_size<K>, plan::k_layout.span());

template <int Period>
constexpr bool repeats = !plan::members_interleave && plan::threads % Period == 0;

// Where a thread has the same coordinate in every task, it works out its addresses once.
constexpr bool keeps_coordinate = repeats<Engine::threads_per_matrix>;

// Where it has the same lines of a shared factor, it keeps them in registers.
constexpr bool shares_a = !plan::A::layout.pitch(GROUP), shares_b = !plan::B::layout.pitch(GROUP);
constexpr bool holds_a = shares_a && repeats<Engine::row_period> && steps == 1;
constexpr bool holds_b = shares_b && repeats<Engine::column_period> && steps == 1;

// The compiler loads a shared factor ahead of any loop, and may spill it. With one task a thread
// that gains nothing, so it is shown that there is no loop.
constexpr bool skips_loop =
    (shares_a || shares_b) && group * Engine::threads_per_matrix <= plan::threads;

// One tile's way through a block. A pair's follower is given the leader's tile of one factor.
class TileProduct {
 public:
  INLINE TileProduct(const Arguments& arguments, u32 tile, void* leaders_tile = nullptr)
      : TileProduct(arguments, locate(arguments, tile), leaders_tile) {}

  INLINE TileProduct(const Arguments& arguments, Position position, void* leaders_tile = nullptr)
      : arguments_(arguments),
        position_(position),
        a_(arguments, position_, shared_memory(), leaders_tile),
        b_(arguments, position_, shared_memory(), leaders_tile),
        epilogue_(arguments, position_, shared_memory()) {}

  // Whether the epilogue's inputs differ from one k-tile to the next.
  static constexpr bool has_own_inputs =
      Tile<plan::C>::present || (Tile<plan::Alpha>::present && !plan::Alpha::layout.cached);

  INLINE void fetch() const {
    if constexpr (!plan::A::layout.from_leader) a_.fetch();
    if constexpr (!plan::B::layout.from_leader) b_.fetch();
    fetch_inputs();
  }

  INLINE void fetch_inputs() const { epilogue_.fetch(); }

  INLINE void multiply() const {
    // Without the shuffle the compiler may read the thread's index anew in every task: slowly.
    const Engine own_engine(shuffle_xor<32>(thread_index(), 0) % Engine::threads_per_matrix);
    FragmentOfA held_a(a_, 0, own_engine.coordinate(), 0);
    FragmentOfB held_b(b_, 0, own_engine.coordinate(), 0);
    u32 members = position_.count<GROUP>(arguments_);
    u32 tasks =
        (plan::members_interleave ? group : least(members, group)) * Engine::threads_per_matrix;
#pragma unroll 1
    for (u32 task = thread_index(); task < tasks; task += plan::threads) {
      u32 member = plan::members_interleave ? task % group : task / Engine::threads_per_matrix;
      if (plan::members_interleave && member >= members) continue;
      u32 rank = plan::members_interleave ? task / group : task % Engine::threads_per_matrix;
      Engine engine = keeps_coordinate ? own_engine : Engine(rank);
#pragma unroll plan::unroll
      for (int step = 0; step < steps; ++step) {
        engine.multiply(holds_a ? held_a : FragmentOfA(a_, member, engine.coordinate(), step),
                        holds_b ? held_b : FragmentOfB(b_, member, engine.coordinate(), step));
      }
      epilogue_.write(engine.finish(), member);
      if (skips_loop) break;
    }
  }

  INLINE void store() const { epilogue_.store(); }

  INLINE void* shared_tile() const {
    return plan::A::layout.for_follower ? a_.start() : b_.start();
  }

 private:
  const Arguments& arguments_;
  Position position_;
  Tile<plan::A> a_;
  Tile<plan::B> b_;
  Epilogue<> epilogue_;
};

template <Role, class... Follower>
INLINE void run(const Arguments& arguments, const Position& position) {
  auto take = [](const auto&... k_tiles) {
    (k_tiles.fetch(), ...);
    commit_copies();
    await_copies<0>();
    synchronize_block();
    (k_tiles.multiply(), ...);
    synchronize_block();
    (k_tiles.store(), ...);
  };
  TileProduct own(arguments, position);
  take(own, Follower(arguments, block_index(), own.shared_tile())...);
}
