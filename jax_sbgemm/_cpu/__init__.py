"""Compiles and loads kernels for this machine's processor."""
