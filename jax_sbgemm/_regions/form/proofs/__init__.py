"""Proves that a problem may leave a loop before the others do."""
