// The entry point for two products that stream the same operand, as both gradients of one do.
//
// Their tiles cover the same stretches of it. After each of the leader's turns, the block does the
// follower's tile, whose operand is then still in the L2 cache. The follower is a small kernel.

KERNEL(leader::plan::threads, leader::plan::resident) void sbgemm(const Arguments arguments) {
  leader::run(arguments, [&](u32 turn) {
    // The follower may take over the leader's memory.
    synchronize_block();
    follower::multiply_tile(arguments, turn, shared_memory() + follower_offset);
  });
}
