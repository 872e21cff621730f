import numpy as np
import pytest
import torch
from torch.nn import functional

from evo import InputError, Life
from evo.organisms.canonicaliser.grammar import END, PADDING, START
from tests.evo.organisms.canonicaliser.small import organism_of


@pytest.fixture
def scrambled():
    """A small model in which every weight matters, and sentences for it."""
    organism = organism_of(width=16, hidden=24, heads=2, decoder_layers=2, bottleneck=8)
    torch.manual_seed(0)
    model = organism.build().double().eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return organism, model, organism.grammar.draw(24, np.random.default_rng(0))


def literal_states(stack, tokens, added=0.0, *, causal):
    stream = 8 * (stack.words(tokens) + stack.positions.weight[: len(tokens)]) + added
    for block in stack.blocks:
        parts = [part.view(len(tokens), 2, -1).transpose(0, 1) for part in block.project(stream).chunk(3, 1)]
        read = functional.scaled_dot_product_attention(*parts, is_causal=causal)
        stream = stream + block.mix(read.transpose(0, 1).flatten(1))
        stream = stream + block.contract(block.expand(stream))
    return stack.norm(stream)


def literal_scores(model, code, words):
    return model.head(
        literal_states(model.decoder, torch.tensor([START, *words]), model.widen(code), causal=True)
    )


def test_a_packed_batch_equals_its_sentences_one_by_one(scrambled):
    organism, model, rows = scrambled
    source, target = (torch.tensor(organism.grammar.render(rows, t)).long() for t in ("surface", "canonical"))
    codes = model.encode(source)
    means = [literal_states(model.encoder, row[row != PADDING], causal=False).mean(0) for row in source]
    torch.testing.assert_close(codes, model.narrow(torch.stack(means)))
    sentences = [row[row != PADDING].tolist() for row in target]
    scores, right = model(codes, target)
    assert right.tolist() == [token for words in sentences for token in [*words, END]]
    one_by_one = [literal_scores(model, code, words) for code, words in zip(codes, sentences, strict=True)]
    torch.testing.assert_close(scores, torch.cat(one_by_one))


def test_batched_decoding_equals_greedy_decoding_without_a_cache(scrambled):
    organism, model, rows = scrambled
    model.head.bias[END] += 2
    codes = 3 * torch.randn(len(rows), 8).double()
    expected = []
    for code in codes:
        words = []
        while len(words) < 12 and (token := int(literal_scores(model, code, words)[-1, END:].argmax())):
            words.append(token + END)
        expected.append(words + [PADDING] * (12 - len(words)))
    assert organism.decode(model, codes).tolist() == expected
    assert len({row.count(PADDING) for row in expected}) > 2


def test_one_wrong_word_fails_one_factor_and_an_unparsed_output_fails_all():
    organism = organism_of()
    rows = organism.grammar.draw(3, np.random.default_rng(0))
    said = rows.copy()
    said["tense"][1] ^= 1
    outputs = np.pad(organism.grammar.canonical(said), ((0, 0), (0, 1)))
    outputs[2, -1] = outputs[2, 0]
    assert organism.exact(outputs, rows).tolist() == [True, False, False]
    read = organism.read(outputs, rows)
    assert len(read) == 8
    assert all(right.tolist() == [True, name != "tense", False] for name, right in read.items())


@pytest.mark.parametrize(
    ("grammar", "target"), [("events", "canonical"), ("sums", "canonical"), ("events", "surface")]
)
@pytest.mark.slow
def test_each_target_is_learnt_on_a_small_corpus(grammar, target):
    organism = organism_of(grammar=grammar, target=target, width=32, hidden=32, batch_size=16)
    rows = organism.grammar.sample(8, np.random.default_rng(0))
    organism.data = {"corpus": rows}
    torch.manual_seed(0)
    model = organism.build()
    organism.train([Life(model, {}, np.random.default_rng(0), np.linspace(0.02, 0, 100), {})])
    with torch.no_grad():
        metrics = organism.score(model.eval(), {"train": rows})
        prompt, wanted = (
            organism.grammar.vocabulary.read(organism.grammar.render(rows, t))[0] for t in ("surface", target)
        )
        assert organism.sample(model, " ".join(prompt).replace(" .", ".").upper(), 50, 1) == " ".join(wanted)
    assert list(metrics) == organism.metrics[: len(metrics)]
    assert metrics["exact_match"] == metrics["token_accuracy"] == 1
    assert {value for name, value in metrics.items() if "round_trip" in name} == (
        {1} if target == "canonical" else set()
    )


def test_tokens_seen_counts_the_source_and_the_decoder_inputs():
    organism = organism_of(width=8, hidden=8, batch_size=4)
    rows = organism.grammar.sample(1, np.random.default_rng(0))
    organism.data = {"corpus": rows}
    model = organism.build()
    organism.train([Life(model, {}, np.random.default_rng(0), np.zeros(3), {})])
    words = np.count_nonzero(organism.grammar.surface(rows)) + np.count_nonzero(
        organism.grammar.canonical(rows)
    )
    assert model.tokens_seen == 3 * 4 * (words + 1)


@pytest.mark.parametrize(
    ("prompt", "message"), [("Alice " * 19, "at most 18"), ("Alice greeted Zebedee", "zebedee")]
)
def test_a_prompt_outside_the_language_is_refused(scrambled, prompt, message):
    organism, model, _ = scrambled
    with pytest.raises(InputError, match=message):
        organism.sample(model, prompt, 20, 0)


def test_without_a_prompt_a_random_sentence_is_rewritten(scrambled):
    organism, model, _ = scrambled
    np.random.seed(0)
    sentence, rewritten = organism.sample(model, "", 20, 0).split("\n")
    assert sentence[-1] in ".?" and rewritten == organism.sample(model, sentence, 20, 0)


@pytest.mark.parametrize("task", [{"heads": 5}, {"batch_size": 1}, {"grammar": "v3"}, {"pairs": 10**9}])
def test_unusable_settings_are_refused_by_name(task):
    with pytest.raises(InputError, match=next(iter(task))):
        organism_of(**task)


@pytest.mark.parametrize("bottleneck", [64, 256])
def test_the_full_preset_has_the_published_size(bottleneck):
    with torch.device("meta"):
        model = organism_of("canonicaliser-full", bottleneck=bottleneck).build()
    assert sum(parameter.numel() for parameter in model.parameters()) == pytest.approx(7.7e6, rel=0.02)
