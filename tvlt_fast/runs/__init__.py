"""The run folder: checkpoints, logs, the hold-out, and earlier formats."""
