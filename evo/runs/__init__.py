"""What one does with a run: create, drive, watch, mend, fork, replay and verify it, and load its models."""
