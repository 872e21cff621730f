"""One module per group of commands. Torch and Ray are imported only by the commands that train."""
