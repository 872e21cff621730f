"""Training and evaluating several of a user's ordinary modules as one, with `torch.func`."""
