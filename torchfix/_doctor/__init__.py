"""Real experiments on real processes. `doctor`, the tests and the benchmark share these."""
