"""The CPU target: a problem to each lane of a vector, in LLVM IR."""
