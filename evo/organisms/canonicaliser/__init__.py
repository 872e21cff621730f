"""A text autoencoder that rewrites a paraphrase in canonical form, with its corpus and its measurements."""
