"""The settings of a run, which training writes and inference reads back."""
