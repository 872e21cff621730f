"""From folders of text to training and held-out tokens."""
