"""The pretraining step beside plain compiled PyTorch, as `doctor --benchmark` and `bench.step` time it."""
