"""Finds, reads and writes weights, in our format and in other projects'."""
