"""Examples of jax_gqa in use. Run them from the root of a checkout."""
