"""Who has children with whom, and their traits. Arrays in, arrays out: no torch, no files."""
