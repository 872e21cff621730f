"""What one does with a run: define, create, drive, watch, mend, fork and verify it, and load its models."""
