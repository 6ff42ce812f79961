"""Writes and reads the shards that `prepare` makes."""
