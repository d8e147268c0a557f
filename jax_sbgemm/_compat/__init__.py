"""Every private or version-dependent use of JAX.

A private name is looked up only where it is used, so that no change in JAX can break our import.
"""
