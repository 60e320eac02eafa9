"""Benchmarks of jax_gqa beside its peers. Run them from the root of a checkout."""
