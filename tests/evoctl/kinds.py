"""Small real runs of an evolution strategy and of a user's own loop."""

from tests import own

AWKWARD = "<i>$\\a$"
LOOP = f"""
class Loop(evo.Trainable):
    def setup(self, traits):
        self.rate, self.x = traits["rate"], 3.0
    def step(self):
        self.x -= self.rate * (self.x + np.random.normal())
        if self.steps_done % 2:
            evo.log(**{{{AWKWARD!r}: self.steps_done}})
        return {{"loss": self.x**2}}
    def save(self, folder):
        (folder / "x").write_text(repr(self.x))
    def load(self, folder):
        self.x = float((folder / "x").read_text())
"""


def own_loop(folder, **settings):
    config = {"organism": "mine:Loop", "generations": 4, "population.size": 6, "development": {"steps": 6}}
    config["traits.rate"] = {"kind": "log", "low": 0.003, "high": 0.3}
    return own.evolved(folder, above=LOOP, **config | settings)


def strategy(folder, **settings):
    config = {"generations": 6, "population.size": 8, "development": {}, "selection": {"scheme": "es"}}
    config |= {"mutation.weight_sigma": 0.1, "traits.unused": {"low": 0, "high": 1}}
    return own.evolved(folder, **config | settings)
