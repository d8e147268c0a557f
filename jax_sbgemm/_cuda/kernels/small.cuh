// The small-matrix kernel, for products whose whole depth fits in shared memory.
//
// A block copies a group of matrices in, multiplies them there, and copies the results out.
// Nothing overlaps within a block: its neighbours on the multiprocessor keep the memory busy.
#pragma once

#include "epilogue.cuh"

KERNEL(plan::threads, plan::resident) void sbgemm(const Arguments arguments) {
  constexpr u32 group = separate_members;
  constexpr int steps = ceil_divide(tile_size<DEPTH>, plan::depths.span());

  Position position;
  position.move(arguments, block_index(), plan::GridAxes{});
  Tile<plan::A> a(arguments, position, shared_memory());
  Tile<plan::B> b(arguments, position, shared_memory());
  Epilogue epilogue(arguments, position, shared_memory());

  a.fetch();
  b.fetch();
  epilogue.fetch();
  commit_copies();
  await_copies<0>();
  synchronize_block();

  u32 members = position.count<GROUP>(arguments);
#pragma unroll 1
  for (u32 task = thread_index(); task < group * Engine::workers; task += plan::threads) {
    u32 member = plan::members_interleave ? task % group : task / Engine::workers;
    if (member >= members) continue;
    Engine engine(plan::members_interleave ? task / group : task % Engine::workers);
#pragma unroll plan::unroll
    for (int step = 0; step < steps; ++step) engine.multiply(a, b, member, step);
    epilogue.write(engine.finish(), member);
  }

  synchronize_block();
  epilogue.store();
}
