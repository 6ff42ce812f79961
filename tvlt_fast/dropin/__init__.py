"""Our ops under other people's models."""
