"""Many small models that train as the rows of one, through `torch.func`."""
