"""Weights & Biases and MLflow. A process of its own sends what the run has logged, so no outage can stop training."""
