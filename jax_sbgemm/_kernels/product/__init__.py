"""The family of one product: a small or a pipelined kernel, with any engine."""
