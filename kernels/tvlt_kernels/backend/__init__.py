"""Decides which of an op's back ends runs it."""
