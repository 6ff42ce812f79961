"""From a SOURCE to batches: manifests, sampling, shards and the loader."""
