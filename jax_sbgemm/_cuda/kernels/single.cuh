// The entry point for one product.

KERNEL(plan::threads, plan::resident) void sbgemm(const Arguments arguments) { run(arguments); }
