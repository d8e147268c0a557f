// The entry point for one product.

KERNEL(plan::threads, plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  run(arguments, locate(arguments, block_index()));
}
