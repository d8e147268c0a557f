"""The family of `geam`: a scaled sum of two arrays, either of them transposed."""
