"""Benchmarks, baselines and compile reports. Run them from the repository's root; see docs/speed.md."""
