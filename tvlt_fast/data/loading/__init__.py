"""Turns a manifest into batches: the row decoder, sampling, workers and DALI."""
