"""Text that a model writes: for the next generation to train on, and to set against the real text."""

from collections.abc import Mapping

import numpy as np

import ecology
from evo.corpora import prose
from evo.corpora.empirical import CONTEXTS, PREFIX_LENGTHS, TOKENS, following_counts
from evo.organisms.microgpt.kernel import Kernel, Sequences
from evo.organisms.microgpt.model import CONTEXT, PADDING, MicroGPT


def sampled(kernel: Kernel, model: MicroGPT, count: int, rng: np.random.Generator) -> Sequences:
    """Chunks like the corpus's, drawn at temperature 1. One that reaches the most letters is closed."""
    chunks = np.full((count, CONTEXT + 1), PADDING, np.int8)
    chunks[:, 0] = prose.BOUNDARY
    open_, chances = np.arange(count), rng.random((prose.CHUNK, count, 1))
    for position in range(1, prose.CHUNK + 2):
        chunks[open_, position] = prose.BOUNDARY  # A kernel predicts no further than a sequence's last token.
        if position > prose.CHUNK or not len(open_):
            break
        odds = kernel.predictions(model, chunks[open_, : position + 1])[:, -1].astype(np.float64)
        drawn = (odds.cumsum(1)[:, :-1] <= chances[position - 1, open_]).sum(1)
        chunks[open_, position] = drawn
        open_ = open_[drawn != prose.BOUNDARY]
    return chunks


def against_the_real(samples: Sequences, held_out: Mapping[str, Sequences]) -> dict[str, float]:
    """Return the samples' divergence from an even mix of the worlds, and their entropy, in nats."""
    own = following_counts(samples)
    if not own.sum(1).all():
        return {"sample_js": np.nan, "sample_entropy": np.nan}
    worlds = np.array([following_counts(sequences) for sequences in held_out.values()])
    real = (worlds / worlds.sum(2, keepdims=True)).mean(0)
    probs = own / own.sum(1, keepdims=True)
    both = ecology.Ecology(worlds=["real", "sampled"], contexts=CONTEXTS, tokens=TOKENS, probs=[real, probs])
    # With equal priors, the excess of merging two worlds is their Jensen-Shannon divergence.
    divergence = ecology.excess(both, "real,sampled").excess
    entropy = -(probs * np.log(probs, where=probs > 0, out=np.zeros_like(probs))).sum() / len(PREFIX_LENGTHS)
    return {"sample_js": divergence, "sample_entropy": float(entropy)}
