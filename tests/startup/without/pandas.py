raise ModuleNotFoundError("tests/startup/sitecustomize.py hides pandas", name="pandas")
