"""Decides whether an op runs on its kernel or on PyTorch."""
