// The small-matrix kernel, for products whose whole depth fits in shared memory.
//
// A block copies a group of matrices in, multiplies them there, and copies the results out.
// Nothing overlaps within a block: its neighbours on the multiprocessor keep the memory busy.

#include "epilogue.cuh"

constexpr u32 group = separate_members;
constexpr int steps = ceil_divide(tile_size<DEPTH>, plan::depths.span());

template <int Period>
constexpr bool repeats = !plan::members_interleave && plan::threads % Period == 0;

// Where a thread has the same seat in every task, it works out its addresses once.
constexpr bool keeps_seat = repeats<Engine::workers>;

// Where it has the same lines of a shared factor, it keeps them in registers.
constexpr bool shares_a = !plan::A::layout.pitch(GROUP), shares_b = !plan::B::layout.pitch(GROUP);
constexpr bool holds_a = shares_a && repeats<Engine::row_period> && steps == 1;
constexpr bool holds_b = shares_b && repeats<Engine::column_period> && steps == 1;

// The compiler loads a shared factor ahead of any loop, and may spill it. With one task a thread
// that gains nothing, so it is shown that there is no loop.
constexpr bool skips_loop = (shares_a || shares_b) && group * Engine::workers <= plan::threads;

// One tile's way through a block. A follower is `lent` the tile of one factor.
class Turn {
 public:
  INLINE Turn(const Arguments& arguments, u32 tile, void* lent = nullptr)
      : arguments_(arguments),
        position_(locate(arguments, tile)),
        a_(arguments, position_, shared_memory(), lent),
        b_(arguments, position_, shared_memory(), lent),
        epilogue_(arguments, position_, shared_memory()) {}

  // Whether the epilogue's inputs differ from turn to turn.
  static constexpr bool has_own_inputs =
      Tile<plan::C>::present || (Tile<plan::Alpha>::present && !plan::Alpha::layout.cached);

  INLINE void fetch() const {
    if constexpr (!plan::A::layout.borrowed) a_.fetch();
    if constexpr (!plan::B::layout.borrowed) b_.fetch();
    fetch_inputs();
  }

  INLINE void fetch_inputs() const { epilogue_.fetch(); }

  INLINE void multiply() const {
    // Without the shuffle the compiler may read the thread's index anew in every task: slowly.
    const Engine seated(shuffle_xor<32>(thread_index(), 0) % Engine::workers);
    FragmentOfA held_a(a_, 0, seated.seat(), 0);
    FragmentOfB held_b(b_, 0, seated.seat(), 0);
    u32 members = position_.count<GROUP>(arguments_);
    u32 tasks = (plan::members_interleave ? group : least(members, group)) * Engine::workers;
#pragma unroll 1
    for (u32 task = thread_index(); task < tasks; task += plan::threads) {
      u32 member = plan::members_interleave ? task % group : task / Engine::workers;
      if (plan::members_interleave && member >= members) continue;
      u32 worker = plan::members_interleave ? task / group : task % Engine::workers;
      Engine engine = keeps_seat ? seated : Engine(worker);
#pragma unroll plan::unroll
      for (int step = 0; step < steps; ++step) {
        engine.multiply(holds_a ? held_a : FragmentOfA(a_, member, engine.seat(), step),
                        holds_b ? held_b : FragmentOfB(b_, member, engine.seat(), step));
      }
      epilogue_.write(engine.finish(), member);
      if (skips_loop) break;
    }
  }

  INLINE void store() const { epilogue_.store(); }

  INLINE void* lend() const { return plan::lends_a ? a_.start() : b_.start(); }

 private:
  static INLINE Position locate(const Arguments& arguments, u32 tile) {
    Position position;
    position.move(arguments, tile, plan::GridAxes{});
    return position;
  }

  const Arguments& arguments_;
  Position position_;
  Tile<plan::A> a_;
  Tile<plan::B> b_;
  Epilogue epilogue_;
};

template <class... Follower>
INLINE void run(const Arguments& arguments) {
  auto take = [](const auto&... turns) {
    (turns.fetch(), ...);
    commit_copies();
    await_copies<0>();
    synchronize_block();
    (turns.multiply(), ...);
    synchronize_block();
    (turns.store(), ...);
  };
  Turn own(arguments, block_index());
  take(own, Follower(arguments, block_index(), own.lend())...);
}
