"""Where a run's bytes lie, in a folder or a bucket, and the lease that admits one writer."""
