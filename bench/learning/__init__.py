"""What the product learns from real data, beside plain baselines."""
