"""The names of the exports. A command can offer them without loading Arrow."""

from typing import Literal

Format = Literal["newick", "plain-newick", "alife", "csv", "json", "dot"]
