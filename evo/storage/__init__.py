"""Every access to a run's files and to Redis. docs/storage.md describes the format."""
