// The entry point for one product.

#include "roles.cuh"

KERNEL(block_threads, plan::blocks_per_sm) void sbgemm(const Arguments arguments) {
  in_each_role([&]<Role role> { run<role>(arguments, locate(arguments, block_index())); });
}
