"""All that talks to Redis. Its client is slow to import, so other packages import these modules late."""
