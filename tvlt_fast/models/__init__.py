"""The packed transformer stack, the models built on it, and their weights."""
