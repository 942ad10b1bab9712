"""Compiling kernels, hashing, threads and the few statistics that every stage uses."""
