"""`evoctl check`: a small trial of an organism, to find what would spoil a long run."""
