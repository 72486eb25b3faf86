"""Choosing an instance. It reads a watcher's snapshots, and knows nothing of registries."""
