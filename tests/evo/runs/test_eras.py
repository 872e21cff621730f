"""Eras: each is the fork that makes the same change, and risks are compared only where they can be."""

import random

import pytest

import evo
from evo.config import Config
from evo.population import eras
from evo.runs.verify import verify
from evo.settings import validated
from evo.storage.run import StoredRun
from evo.studies.conditions import conditions
from evoctl.report.findings import findings
from tests import own, support
from tests.evo.genealogy import naive
from tests.evo.runs.combinations import MEMBERS, METHOD, steps_in_turn

COMMON = {
    "generations": 4,
    "population.size": 4,
    "traits.lr": {"kind": "log", "low": 1e-3, "high": 0.1, "initial": 0.09},
}
CHANGES = [
    {"development.steps": 5, "mutation.weight_sigma": 0.1, "seed": 9},
    {"selection.scheme": "wright-fisher", "selection.strength": 30, "population.size": 7},
    {"traits.lr.high": 0.01, "optimizer.inherit": True},
    {"population.inherit": "base", "development.on_error": "record", "development.steps": 1},
    {"reproduction.parents": 2, "reproduction.method": "distil"},
    {"selection.scheme": "pareto", "selection.objectives": {"loss": "min", "size": "max"}},
]


def rows_of(run):
    """Without the column `era`."""
    return repr(
        [{key: value for key, value in row.items() if key != "era"} for row in support.genealogy(run)]
    )


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: next(iter(change)))
@pytest.mark.slow
def test_an_era_equals_the_fork_that_makes_its_change_however_it_is_resumed_or_forked(tmp_path, change):
    plain = own.evolved(tmp_path / "plain", MEMBERS, METHOD, **COMMON)
    evo.evolve(fork := evo.fork(plain, 2, tmp_path / "fork", overrides=change))
    settings = COMMON | {"eras": [{"start": 3, "set": change}]}
    run = own.evolved(tmp_path / "era", MEMBERS, METHOD, **settings)
    assert rows_of(run) == rows_of(fork) != rows_of(plain)
    assert [row["era"] for row in support.genealogy(run) if not row["slot"]] == [0, 0, 0, 1, 1]
    others = [steps_in_turn(tmp_path / "resumed", settings)]
    others += [evo.fork(run, at, tmp_path / str(at)) for at in (1, 2, 3)]
    others.append(evo.fork(plain, 1, tmp_path / "later", overrides={"eras": settings["eras"]}))
    for other in others:
        evo.evolve(other)
        assert repr(support.genealogy(other)) == repr(support.genealogy(run))
    assert not verify(run).problems and evo.replay(run, 13)["equal"]


def test_the_settings_in_force_are_those_of_a_walk_through_the_generations():
    for seed in range(200):
        rng = random.Random(seed)
        every, starts = rng.randint(3, 7), sorted(rng.sample(range(12), 4))
        first = rng.choice(starts)
        given = [
            {"start": start, "set": {rng.choice(["seed", "development.steps"]): number}}
            | ({"every": every} if first <= start < first + every and rng.random() < 0.7 else {})
            for number, start in enumerate(starts, start=1)
        ]
        config, now, latest, seen = (
            validated(Config, {"eras": given}),
            {"seed": 0, "development.steps": 100},
            0,
            set(),
        )
        for generation in range(40):
            for number, era in enumerate(given, start=1):
                if generation in range(era["start"], 40, era.get("every", 40)):
                    now, latest = now | era["set"], number
            own_config = config.at(generation)
            assert (own_config.seed, own_config.development.steps) == tuple(now.values())
            assert eras.number(config.eras, generation) == latest
            seen.add(tuple(now.values()))
        assert {(one.seed, one.development.steps) for one in config.in_all_eras} == seen


def alternating(corpus, out, **more):
    cycle = [
        {"start": start, "every": 4, "set": {"task": {"evaluation_weights": {world: 1}}}}
        for start, world in ((0, "north"), (2, "west"))
    ]
    settings = {"task.corpus": corpus, "generations": 6, "population.size": 3, "evaluation.sequences": 20}
    settings |= {"ecology.measure": False, "founders.one_world": False, "task.train_weights": {"north": 1}}
    return evo.create("languages", out, overrides=settings | {"eras": cycle, "selection.elites": 1} | more)


def test_the_best_and_the_statistics_respect_a_change_of_the_evaluation_ecology(tmp_path, corpus, redis_url):
    evo.evolve(run := alternating(corpus, tmp_path / "run", generations=7), redis=redis_url)
    rows, genealogy = support.genealogy(run), evo.open_genealogy(run)
    assert [row["era"] for row in rows[::3]] == [1, 1, 2, 2, 1, 1, 2, 2]
    assert all(row["risk"] == row[f"metric_loss_{('north', 'west')[row['era'] - 1]}"] for row in rows)
    best = naive.best(rows[18:])
    assert (
        genealogy.best()["id"]
        == evo.open_genealogy("run", redis_url).best()["id"]
        == best
        != naive.best(rows)
    )
    assert evo.evaluate(run)[0]["metric_loss"] == rows[best]["risk"] and not verify(run).problems

    steps = genealogy.statistics().to_pylist()[1:]
    assert [step["generation"] for step in steps if step["change"] is None] == [2, 4, 6]
    assert all(step["price"] is not None for step in steps)
    summary = genealogy.summary()
    assert [(one["first"], one["last"]) for one in summary["stretches"]] == [(1, 1), (2, 3), (4, 5), (6, 7)]
    assert any("changed the evaluation ecology 3 times" in line for line in findings(genealogy.snapshot()))


def test_patience_starts_anew_with_another_evaluation_ecology(tmp_path, corpus):
    idle = {"development.steps": 0, "mutation.weight_sigma": 0}
    for patience, reached in ((2, 6), (1, 1)):
        evo.evolve(
            run := alternating(corpus, tmp_path / str(patience), **idle, **{"stopping.patience": patience})
        )
        assert support.genealogy(run)[-1]["generation"] == reached


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([{"start": 90, "set": {"development.stpes": 1}}], "in era 1, from generation 90: unknown setting"),
        ([{"start": 1, "set": {"task.width": 64}}], r"an era cannot change task\.width"),
        ([{"start": 1, "set": {"task.evaluation_weights": {"east": 1}}}], "in era 1, .* names no world"),
        ([{"start": 1, "set": {"task.train_weights": 3}}], r"in era 1, .*task\.train_weights"),
        ([{"start": 1, "set": {"selection.risk": "loss_west"}}], r"an era cannot change selection\.risk"),
        ([{"start": 1, "set": {"checkpoint.keep_last": 3}}], "belongs to the whole run"),
        (
            [
                {
                    "start": 1,
                    "set": {"selection": {"scheme": "pareto", "objectives": {"loss": "min", "a": "min"}}},
                }
            ],
            "metric 'a'",
        ),
        ([{"start": 2, "set": {}}, {"start": 2, "set": {}}], "must start later"),
        ([{"start": 0, "every": 2, "set": {}}, {"start": 1, "every": 3, "set": {}}], "the same `every`"),
        ([{"start": 0, "every": 2, "set": {}}, {"start": 2, "every": 2, "set": {}}], "within its 2"),
        ([{"strat": 1, "set": {}}], r"nearest known one is eras\.0\.start"),
        (
            [
                {"start": 0, "set": {"selection.elites": 0, "population.size": 2}},
                {"start": 1, "set": {"selection.elites": 3}},
            ],
            r"in era 2, .*selection\.elites is above",
        ),
    ],
)
def test_every_era_is_validated_when_the_run_is_made(tmp_path, corpus, given, cause):
    with pytest.raises(evo.InputError, match=cause):
        alternating(corpus, tmp_path / "run", eras=given)
    assert not (tmp_path / "run").exists()


def test_what_has_no_effect_gets_a_warning_and_a_resume_needs_the_column(tmp_path):
    given = [{"start": 1, "set": {"selection.fraction": 0.1, "development.lr": 1}}, {"start": 3, "set": {}}]
    said = own.warnings(tmp_path / "eras", eras=given)
    assert ["fraction has no effect" in said[0], "generation 3 has no effect" in said[1]] == [True] * len(
        said
    )
    with pytest.warns(evo.InputWarning, match="development.lr holds only until an era sets it"):
        evo.amend(tmp_path / "eras" / "run", overrides={"development.lr": 0.5})
    with pytest.raises(evo.InputError, match="the column era, which this needs: fork it"):
        evo.amend(own.evolved(tmp_path / "plain"), overrides={"eras": given})


def test_an_era_does_not_bring_selection_into_a_control(tmp_path):
    given = [{"start": 1, "set": {"selection.scheme": "tournament", "development.steps": 1}}]
    runs = evo.create_study(
        own.write(tmp_path), tmp_path / "study", seeds=1, control=True, overrides={"eras": given}
    )
    for run in runs:
        evo.evolve(run)
    assert {row["fitness"] for row in support.genealogy(runs[1])} == {1}
    selected, neutral = conditions(runs)
    assert neutral.controls(selected) and (selected.label, neutral.label) == ("selection", "neutral")


def test_each_of_many_eras_is_validated_once_and_by_itself(tmp_path, monkeypatch):
    many = [{"start": n, "set": {"development.lr": n / 1001}} for n in range(1, 301)]
    sizes = []
    monkeypatch.setattr(
        "evo.config.validated",
        lambda kind, tables: sizes.append(len(tables["eras"])) or validated(kind, tables),
    )
    run = StoredRun(own.create(tmp_path, eras=many, generations=300))
    assert [run.config.at(n).development.lr for n in (1, 150, 400)] == [1 / 1001, 150 / 1001, 300 / 1001]
    assert sizes == [0] * 300


@pytest.mark.parametrize("setting", [{"traits.lr.initial": 0.01}, {"traits": {"lr": {"grid": [0.01]}}}])
def test_an_era_after_the_founders_cannot_set_their_traits(tmp_path, setting):
    trait = {"traits.lr": {"kind": "log", "low": 1e-3, "high": 0.1}}
    with pytest.raises(evo.InputError, match=r"traits\.lr\.\w+ is for the founders"):
        own.create(tmp_path, eras=[{"start": 1, "set": setting}], **trait)
    run = own.evolved(tmp_path, eras=[{"start": 0, "set": setting}], **trait)
    assert [row["trait_lr"] for row in support.genealogy(run)[:2]] == pytest.approx([0.01] * 2)
