"""Keys, manifests, shards and checkpoints on any fsspec URL."""
