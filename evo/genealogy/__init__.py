"""Reading a run's individuals, from its folder or from Redis. Nothing here imports torch."""
