"""The presets `reward` and `merge`: evolution strategies on an adapter, and on the weights of a mix."""

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import evo
from evo.organisms.loading import open_organism
from evo.runs.verify import verify
from evo.storage.run import StoredRun
from tests import language, support
from tests.evo.organisms.huggingface.test_adapters import TOKENS, elsewhere, updates
from tests.evo.organisms.huggingface.test_examples import greedy

IN_BATCHES = """
import numpy as np

def vowels(answer, example, raw):
    return sum(map(answer.count, "aeiou")) + example["bonus"] + len(raw) / 100

def together(answers, examples, raw):
    assert len(answers) == 3
    return np.array([*map(vowels, answers, examples, raw)])

def too_few(answers, examples):
    return [0.0]
"""


def test_the_strategy_raises_a_reward_and_moves_only_the_second_factors(tmp_path, model):
    settings = {"task.reward": "scoring:vowels", "population.size": 16, "generations": 8}
    run = language.evolved(tmp_path / "run", model, "reward", **settings, **{"mutation.weight_sigma": 0.3})
    before, after = evo.evaluate(run, [0, "best"], overrides={"evaluation.sequences": None})
    assert after["metric_reward"] > before["metric_reward"] and "metric_loss" not in after
    first, last = (evo.load_model(run, one).state_dict() for one in (0, "best"))
    assert all(torch.equal(first[name], last[name]) == ("lora_A" in name) for name in first)
    assert evo.replay(run, 21)["equal"] and not verify(run).problems


def test_a_reward_may_take_a_whole_batch(tmp_path, model, monkeypatch):
    monkeypatch.setattr(language, "REWARD", IN_BATCHES)

    def rewards(name):
        run = language.evolved(tmp_path / name, model, "reward", **{"task.reward": f"scoring:{name}"})
        return [row["metric_reward"] for row in support.genealogy(run)]

    assert rewards("together") == rewards("vowels")
    with pytest.raises(evo.RunFailed, match="a number for each of its 3 answers"):
        rewards("too_few")


def test_an_exact_match_needs_no_more_tokens_than_the_longest_completion(tmp_path, model):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    examples = []
    for prompt in (row["messages"][0]["content"] for row in language.rows()):
        answer = greedy(base, tokenizer.encode(support.END + prompt), 2)
        if tokenizer.encode(prompt + tokenizer.decode(answer))[-2:] == answer:
            examples.append({"prompt": prompt, "completion": tokenizer.decode(answer)})
    settings = {"task.answer_tokens": "auto", "generations": 0, "evaluation.sequences": None}
    run = language.evolved(tmp_path / "run", model, "reward", examples, **settings)
    assert open_organism(StoredRun(run), torch.device("cpu"))._task.longest_answer == 2
    assert support.genealogy(run)[0]["metric_reward"] == 1


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, model):
    """A run, and the updates of the two adapters that it mixes."""
    folder = tmp_path_factory.mktemp("mixed")
    one = elsewhere(folder / "one", model, 1, lora_alpha=1)
    two = elsewhere(folder / "two", model, 2, r=3, use_rslora=True, target_modules=["v_proj", "up_proj"])
    settings = {"founders.checkpoints": [folder / "one", folder / "two"], "task.adapter.rank": 6}
    settings |= {"generations": 5, "population.size": 8, "evaluation.resample": False}
    return language.evolved(folder / "run", model, "merge", **settings), updates(one), updates(two)


def test_a_mix_starts_from_the_average_and_weighs_each_adapter_in_each_layer(mixed):
    run, one, two = mixed
    rows, best = support.genealogy(run), evo.open_genealogy(run).best()
    assert best["risk"] < rows[0]["risk"] and len({row["risk"] for row in rows[-8:]}) == 8
    evolved = evo.load_model(run).mixing.detach()
    assert len(evolved.unique()) == 4 and evo.replay(run, 13)["equal"]
    for individual, weights in ((0, torch.full((2, 2), 0.5)), ("best", evolved)):
        for name, update in updates(evo.load_model(run, individual).peft()).items():
            first, second = weights[int(name.split(".")[4])]
            expected = first * one.get(name, 0 * update) + second * two.get(name, 0 * update)
            torch.testing.assert_close(update, expected)


def test_a_mix_is_exported_as_plain_peft_and_founds_other_runs(tmp_path, model, mixed):
    run, expected = mixed[0], evo.load_model(mixed[0])(TOKENS).logits
    support.in_process("export", run, "best", "--out", tmp_path / "adapter")
    support.in_process("export", run, "best", "--out", tmp_path / "whole", "--merged")
    settings = {"founders.checkpoints": f"{run}:best", "founders.steps": 0, "task.adapter.rank": 6}
    for other in (
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "whole"),
        evo.load_model(language.evolved(tmp_path / "next", model, generations=0, **settings)),
    ):
        torch.testing.assert_close(other(TOKENS).logits, expected, atol=1e-4, rtol=0)


def test_mixing_weights_learn_by_gradients_alike_in_a_shared_pass_and_alone(tmp_path, corpus):
    model = support.write_tiny_model(tmp_path / "gpt2", corpus, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    for seed in (1, 2):
        elsewhere(tmp_path / str(seed), model, seed, target_modules=["c_fc"], fan_in_fan_out=True)
    settings = {"founders.checkpoints": [tmp_path / "1", tmp_path / "2"], "task.mix": True}
    settings |= {"task.adapter.rank": 4, "generations": 0, "task.context": None, "task.answer_tokens": 1}
    examples = [{"text": row["messages"][0]["content"]} for row in language.rows()]
    shared, alone = (
        evo.load_model(
            language.evolved(
                tmp_path / f"run-{size}",
                model,
                examples=examples,
                **settings,
                **{"resources.stack_size": size},
            ),
            1,
        ).mixing
        for size in (4, 1)
    )
    torch.testing.assert_close(shared, alone, atol=1e-4, rtol=0)
    assert (shared != 0.5).all()


@pytest.mark.parametrize(
    ("preset", "settings", "message"),
    [
        ("merge", {}, "task.mix needs the adapters to mix"),
        ("merge", {"task.adapter": None}, "mix is for adapters"),
        ("reward", {"task.answer_tokens": 0}, 'neither a whole number of 1 or more nor "auto"'),
        ("adapters", {"task.measure_loss": False}, "leaves no metric"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, model, preset, settings, message):
    with pytest.raises(evo.InputError, match=message):
        language.create(tmp_path / "run", model, preset, **settings)
