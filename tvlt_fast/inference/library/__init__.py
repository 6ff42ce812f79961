"""The index of a video library: its format, building it, and looking vectors up in it."""
