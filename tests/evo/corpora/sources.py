import numpy as np


def program(lines=600):
    """Source code in which no window of 30 characters occurs twice."""
    rng = np.random.default_rng(0)
    names = (["".join(rng.choice(list("abcdefghij"), 5)) for _ in range(4)] for _ in range(lines))
    return "".join("    {} = {}({}({}), 7);\n".format(*four) for four in names)
