"""Lowers eigh, SVD and QR."""
