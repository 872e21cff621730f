"""The tasks' draws and metrics, and the choice of a kernel, in real runs."""

import numpy as np
import pytest
import torch

import evo
from ecology import InputError
from evo.corpora import code, prose
from evo.errors import RunFailed
from evo.organisms.loading import open_organism
from evo.organisms.microgpt import native
from evo.organisms.microgpt.cores import Cores
from evo.storage.run import StoredRun
from evo.trainers.process import on_threads
from tests import support
from tests.evo.corpora.sources import program
from tests.evo.organisms.microgpt import plain

DRAWS = 4000
SAMPLING_ERROR = 4 * 0.5 / DRAWS**0.5


@pytest.fixture
def create(tmp_path, corpus):
    (tmp_path / "main.c").write_text(program())

    def created(kind="prose", name="run", **overrides):
        config = {
            "generations": 2,
            "population": {"size": 3},
            "task": {"kind": kind, "corpus": corpus if kind == "prose" else tmp_path / "main.c"},
            "development": {"steps": 4, "lr": 0.005},
            "evaluation": {"sequences": 6},
        }
        return evo.create(config, tmp_path / name, overrides=overrides)

    return created


@pytest.fixture
def with_native():
    support.need(native.library(), "the native kernel was not built")


def opened(run):
    return open_organism(StoredRun(run), torch.device("cpu"))


def drawn(organism, **traits):
    return organism.task.draw(traits, np.random.default_rng(0), DRAWS)


def share_among(rows, windows):
    known = {window.tobytes() for window in windows}
    return np.mean([row.tobytes() in known for row in rows])


def plain_losses(model, rows):
    return [plain.losses(model, np.array(row)).detach().numpy() for row in rows]


@pytest.mark.parametrize(
    ("weights", "traits", "expected"),
    [
        (None, {}, [1 / 3] * 3),
        ({"north": 3, "west": 1}, {}, [0.75, 0, 0.25]),
        (None, {"share_north": 0.0, "share_south": 3.0}, [0, 0.75, 0.25]),
        ({"west": 1}, {"share_west": 0.0}, [0, 0, 1]),
    ],
)
def test_prose_is_drawn_from_the_training_mix(create, corpus, weights, traits, expected):
    rows = drawn(opened(create(**{"task.train_weights": weights})), **traits)[:, :-1]
    shares = [share_among(rows, world.training) for world in prose.read_worlds([corpus], 0).values()]
    assert sum(shares) == pytest.approx(1)
    assert shares == pytest.approx(expected, abs=SAMPLING_ERROR)
    assert [share == 0 for share in shares] == [share == 0 for share in expected]


def test_prose_loss_weighs_tokens_within_a_world_and_then_worlds(create):
    organism = opened(create(**{"task.evaluation_weights": {"north": 1, "south": 3}}))
    model = organism.build()
    assert sum(weight.numel() for weight in model.parameters()) == 27_328
    held_out = organism.task.held_out.items()
    expected = {f"loss_{w}": np.concatenate(plain_losses(model, rows[:6])).mean() for w, rows in held_out}
    expected["loss"] = (expected["loss_north"] + 3 * expected["loss_south"]) / 4
    assert organism.evaluate(model, {}) == pytest.approx(expected, rel=1e-5)


def test_predictions_follow_exactly_the_prefix(create):
    organism = opened(create())
    model, lengths = organism.build().requires_grad_(False), (3, 8, 24)
    chunks = [torch.tensor(row[row >= 0]).long() for row in organism.task.held_out["west"]]
    assert min(map(len, chunks[:5])) < 26, "the longest prefix should pass over a chunk"
    for length, found in zip(lengths, organism.predictions(model, "west", lengths, 5), strict=True):
        prefixes = [chunk[: 1 + length] for chunk in chunks if len(chunk) - 2 >= length][:5]
        expected = [plain.logits(model, prefix)[-1].softmax(-1).numpy() for prefix in prefixes]
        np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_code_validation(create):
    organism = opened(create("code-validation"))
    balanced = organism.data["training"][0]
    for alpha in (0, 0.3, 1):
        rows = drawn(organism, alpha=alpha)
        assert (rows[:, 0] == code.BOUNDARY).all() and (rows[:, 31:] == -1).all()
        kept = share_among(rows[:, 1:31], balanced)
        assert kept == pytest.approx(alpha, abs=SAMPLING_ERROR if 0 < alpha < 1 else 0)
        assert share_among(rows[:, 1:31], code.scrubbed(balanced)) == pytest.approx(1 - kept)
    model = organism.build()
    sequences = ([[code.BOUNDARY, *window] for window in twin[:6]] for twin in organism.data["held_out"])
    good, bad = (np.mean(plain_losses(model, rows)) for rows in sequences)
    assert organism.evaluate(model, {}) == pytest.approx(
        {"loss": good, "discrimination": bad - good}, abs=1e-5
    )


def test_balance_checking(create):
    organism = opened(create("balance-checking"))
    for alpha in (0, 0.3, 1):
        rows = drawn(organism, alpha=alpha)
        nested, labelled = code.nests(rows[:, 1:31]), rows[:, 31] != -1
        assert share_among(rows[:, 1:31], np.concatenate(organism.data["training"])) == 1
        assert nested.mean() == pytest.approx(0.5, abs=SAMPLING_ERROR)
        assert labelled.mean() == pytest.approx(alpha, abs=SAMPLING_ERROR if 0 < alpha < 1 else 0)
        assert (rows[:, 31] == np.where(nested, code.BALANCED, code.UNBALANCED))[labelled].all()
    model = organism.build()
    twins = zip(organism.data["held_out"], (code.BALANCED, code.UNBALANCED), strict=True)
    each = np.array(
        plain_losses(model, [[code.BOUNDARY, *w, label] for twin, label in twins for w in twin[:6]])
    )
    expected = {"loss": each[:, :-1].mean(), "label_loss": each[:, -1].mean()}
    assert organism.evaluate(model, {}) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", ["prose", "code-validation", "balance-checking"])
def test_metrics_are_named_in_advance(create, kind):
    organism = opened(create(kind))
    assert list(organism.metrics) == list(organism.evaluate(organism.build(), {}))


def test_weights_are_as_readable_as_the_rest_of_a_run(create):
    run = create(generations=0)
    evo.evolve(run)
    assert {file.stat().st_mode for file in run.rglob("*.safetensors")} == {(run / "run.json").stat().st_mode}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"task.corpus": []}, "task.corpus must name a folder"),
        ({"task.width": 40}, "multiple of 16"),
        ({"task.heads": 5}, "must divide width"),
        ({"task.kernel": "fast"}, "'native' or 'torch'"),
        ({"task.train_weights.east": 1}, "names no world"),
        ({"task.evaluation_weights.west": 0}, "gives no world any weight"),
        ({"traits.alpha": {"low": 0, "high": 2, "sigma": 0.1}}, r"within \[0, 1\]"),
    ],
)
def test_wrong_settings(create, overrides, message):
    with pytest.raises(InputError, match=message):
        create(**overrides)


def test_a_fork_may_change_the_kernel_and_then_differs_only_by_rounding(create, tmp_path, with_native):
    run = create(**{"optimizer.inherit": True, "checkpoint.keep_last": 3})
    assert StoredRun(run).config.task["kernel"] == "native"
    evo.evolve(run)
    fork = evo.fork(run, 0, tmp_path / "fork", overrides={"task.kernel": "torch"})
    evo.evolve(fork)
    for ours, theirs in list(zip(support.genealogy(run), support.genealogy(fork), strict=True))[3:]:
        assert ours["risk"] == pytest.approx(theirs["risk"], abs=1e-4)
        assert ours["weights_sha256"] != theirs["weights_sha256"]


def test_a_run_in_process_takes_torchs_cores_and_keeps_its_bits(create, with_native, monkeypatch):
    counts, found = [], []
    monkeypatch.setattr(native, "Cores", lambda count, beat: counts.append(count) or Cores(count, beat))
    for cores, threads in ((1, 1), (3, 1), (1, 2)):
        overrides = {
            "development.sampled_share": 0.5,
            "evaluation.sequences": 30,
            "resources.threads": threads,
        }
        run = create(name=f"{cores}-{threads}", **overrides)
        with on_threads(cores):
            evo.evolve(run)
        found.append((counts[-1], support.genealogy(run)))
    assert found == [(count, found[0][1]) for count in (1, 3, 2)]


def test_an_evaluation_takes_the_threads_that_it_is_given(create, with_native, monkeypatch):
    run, counts = create(), []
    evo.evolve(run)
    monkeypatch.setattr(native, "Cores", lambda count, beat: counts.append(count) or Cores(count, beat))
    support.in_process("evaluate", run, "--set", "resources.threads=3")
    assert set(counts) == {3}


def test_without_the_native_kernel_nothing_falls_back_silently(create, monkeypatch, with_native):
    made_elsewhere = create(name="native")
    monkeypatch.setattr(native, "library", lambda: None)
    with pytest.raises(RunFailed, match=r'^task.kernel is "native", but .* without its C kernel'):
        evo.evolve(made_elsewhere)
    with pytest.raises(InputError, match="without its C kernel"):
        create(**{"task.kernel": "native"})
    run = create()
    assert StoredRun(run).config.task["kernel"] == "torch"
    assert evo.evolve(run) == "finished"


def test_a_child_is_distilled_toward_its_donor_and_worlds_are_shared_cases(create):
    settings = {"reproduction": {"parents": 2, "method": "distil", "imitation": 1, "rate": 0.7}}
    settings |= {"selection.sharing": "worlds", "founders.one_world": True, "generations": 1}
    evo.evolve(run := create(**settings, **{"development.steps": 100}))
    row = next(row for row in support.genealogy(run) if row["donor_ids"])
    tokens = torch.randint(26, (50, 12), generator=torch.Generator().manual_seed(0))
    child, parent, donor = (
        evo.load_model(run, key)(tokens).log_softmax(-1)
        for key in (row["id"], row["parent_id"], *row["donor_ids"])
    )
    assert (donor.exp() * (donor - child)).sum() < 0.5 * (donor.exp() * (donor - parent)).sum()
    losses = [row[f"metric_loss_{world}"] for world in ("north", "south", "west")]
    assert row["metric_worlds"] == pytest.approx(np.exp(-np.array(losses)).mean())
    assert evo.replay(run, row["id"])["equal"]
