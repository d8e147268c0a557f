// The entry point for two products that stream the same factor, as both gradients of one do.
//
// Their tiles cover the same stretches of it. The leader copies each in, and the follower, a small
// kernel, reads it there in shared memory.

KERNEL(leader::plan::threads, leader::plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  leader::run<BOTH, follower::TileProduct>(arguments, leader::locate(arguments, block_index()));
}
