"""Real servers and breakable links, which the tests and the benchmarks share."""
