"""One train_step (step.py), and the loop that logs, saves and validates around it (loop.py)."""
