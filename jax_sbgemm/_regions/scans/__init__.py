"""Rewrites of scans, jaxpr to jaxpr. `form/finding.py` keeps those that give faster regions."""
