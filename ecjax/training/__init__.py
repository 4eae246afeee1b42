"""The loop, its counters, evaluation and random streams, as pure JAX over a block of runs."""
