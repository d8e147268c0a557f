"""The family of both gradients of a product, in one launch that reads the cotangent once."""
