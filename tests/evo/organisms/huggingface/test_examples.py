"""Training and scoring on examples, against what transformers gives for one example at a time."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer

import evo
from evo.organisms.huggingface.tokens import tokenised
from evo.organisms.loading import open_organism
from evo.runs.verify import verify
from evo.storage.run import StoredRun
from tests import language, support
from tests.language import chat
from tests.support import END

BASE_ALONE = {"generations": 0, "population.size": 3, "development.steps": 0, "task.held_out": 1}
BASE_ALONE |= {"evaluation.sequences": None}


def greedy(model, tokens, most):
    new = []
    while len(new) < most and (following := int(model(torch.tensor([tokens + new])).logits[0, -1].argmax())):
        new.append(following)
    return new


def test_the_assistants_turns_alone_are_learnt_and_a_spelt_out_token_stays_text(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    found = tokenised(tokenizer, chat("ka", "ni", f"tu {END}"), "sa")
    assert tokenizer.decode(found.tokens) == f"u:ka{END}a:ni{END}u:tu {END}{END}a:sa{END}"
    assert tokenizer.decode(np.array(found.tokens)[found.learnt]) == f"ni{END}sa{END}"
    assert tokenizer.decode(found.tokens[found.prompt_length :]) == f"sa{END}"
    assert found.tokens.count(0) == 4


def test_a_template_that_rewrites_earlier_turns_learns_the_last(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = language.TEMPLATE.replace(
        "{{ m.content }}", "{{ '!' if loop.last and m.role[0] == 'a' }}{{ m.content }}"
    )
    found = tokenised(tokenizer, chat("ka", "ni", "tu"), "sa")
    assert tokenizer.decode(np.array(found.tokens)[found.learnt]) == f"!sa{END}"


@pytest.mark.parametrize(
    "message",
    [
        "{{ m.content }}",
        "{{ m.content | trim }}{{ m.tool_calls }}",
        "[{{ loop.index }}]{{ m.content }}",
        "{{ '-' if loop.index == 6 }}{{ m.content }}",
        "{{ raise_exception('no') if m.role == 'tool' and not loop.previtem.tool_calls }}{{ m.content }}",
    ],
)
def test_each_answer_of_a_chat_is_what_the_template_adds_for_it(model, message):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = language.TEMPLATE.replace("{{ m.content }}", message)
    messages = [{"role": "system", "content": "lu"}, *chat("ka", "ni ", "ka", "ni ", "a:ni", "")]
    messages[-1]["tool_calls"] = ["ri"]
    messages += [{"role": "tool", "content": "7"}, {"role": "assistant", "content": "sa"}, *chat("tu", "ri")]

    def text(count, asking):
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, add_generation_prompt=asking)

    found = tokenised(tokenizer, messages[:-1], "ri")
    turns = [turn for turn, one in enumerate(messages) if one["role"] == "assistant"]
    assert tokenizer.decode(found.tokens) == text(len(messages), False)
    assert tokenizer.decode(np.array(found.tokens)[found.learnt]) == "".join(
        text(turn + 1, False).removeprefix(text(turn, True)) for turn in turns
    )


@pytest.mark.parametrize("scaffold", ["", "{{ '!' if loop.last and m.role[0] == 'a' }}"])
def test_the_work_on_a_chat_grows_as_its_turns_do(model, monkeypatch, scaffold):
    tokenizer, rendered = AutoTokenizer.from_pretrained(model), []
    tokenizer.chat_template = language.TEMPLATE.replace("{{ m.content }}", scaffold + "{{ m.content }}")
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(
        tokenizer, "apply_chat_template", lambda own, **rest: rendered.append(len(own)) or render(own, **rest)
    )

    def work(turns):
        rendered.clear()
        tokenised(tokenizer, chat(*(f"ka {n}" for n in range(turns - 1))), "sa")
        return sum(rendered)

    assert work(1000) < 11 * work(100)


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"text": text},
        lambda text: {"prompt": "ka", "completion": text.replace(" ", "-")},
        lambda text: {"messages": chat(text, "ni", "tu", "sa")},
    ],
)
def test_an_example_of_20_mb_never_reaches_the_tokenizer_whole(tmp_path, model, monkeypatch, row):
    encode, lengths = transformers.PreTrainedTokenizerBase.encode, []

    def counted(tokenizer, text, **options):
        lengths.append(len(text))
        assert sum(lengths) < 200_000
        return encode(tokenizer, text, **options)

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "encode", counted)
    with pytest.raises(evo.InputError, match=r"too long .* line 1, and the longest has over \d+ tokens"):
        language.create(tmp_path / "run", model, examples=[row("kanitusari " * 2_000_000)])
    assert lengths


def test_a_long_example_that_fits_is_tokenised_whole(model):
    tokenizer, text = AutoTokenizer.from_pretrained(model), "kani tu " * 10_000
    tokens = tokenizer.encode(f"{END}{text}{END}")
    assert tokenised(tokenizer, "", text, most=len(tokens)).tokens == tokens


def test_the_loss_is_on_the_completions_of_each_kind_and_weighs_the_worlds(tmp_path, model):
    examples = [
        {"text": "kani tu sa", "world": "a"},
        {"prompt": "ri lu ka ni", "completion": " tu", "world": "a"},
        {"messages": chat("sa", "lu lu ri"), "world": "b"},
    ]
    settings = BASE_ALONE | {"task.evaluation_weights": {"a": 3, "b": 1}}
    row = support.genealogy(language.evolved(tmp_path / "run", model, examples=examples, **settings))[0]
    base, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)

    def losses(prompt, completion):
        asked, answer = tokenizer.encode(prompt), tokenizer.encode(completion)
        odds = base(torch.tensor([asked + answer])).logits[0].log_softmax(-1)
        return [-odds[len(asked) + place - 1, token].item() for place, token in enumerate(answer)]

    a = np.mean(losses(END, f"kani tu sa{END}") + losses(f"{END}ri lu ka ni", f" tu{END}"))
    b = np.mean(losses(f"u:sa{END}a:", f"lu lu ri{END}"))
    assert [row[f"metric_loss{end}"] for end in ("_a", "_b", "")] == pytest.approx(
        [a, b, 0.75 * a + 0.25 * b]
    )


def test_answers_in_a_batch_are_the_likeliest_tokens_and_exact_match_counts_them(tmp_path, model):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(model), AutoTokenizer.from_pretrained(model)
    prompts = [row["messages"][0]["content"] for row in language.rows(10)]
    answers = [tokenizer.decode(greedy(base, tokenizer.encode(f"u:{p}{END}a:"), 12)) for p in prompts]
    assert any(
        len(set(own := tokenizer.encode(answer))) < len(own) for answer in answers
    )  # A penalty would show.
    wanted = [f" {answer}\n" if n < 7 else "no" for n, answer in enumerate(answers)]
    examples = [{"messages": chat(*pair)} for pair in zip(prompts, wanted, strict=True)]
    settings = BASE_ALONE | {"task.answer_tokens": 12, "task.context": 48, "task.batch_size": 4}
    run = language.evolved(tmp_path / "run", model, "reward", examples, **settings)
    row = support.genealogy(run)[0]
    assert (row["metric_reward"], [n for n in row if "metric" in n]) == (
        0.7,
        ["metric_loss", "metric_reward"],
    )
    for prompt, answer in zip(prompts[:3], answers, strict=False):
        options = "--prompt", prompt, "--temperature", 0, "--tokens", 12, "--json"
        assert json.loads(support.in_process("sample", run, *options))["text"] == answer


def test_a_users_reward_gets_the_example_is_stored_with_the_run_and_can_be_updated(tmp_path, model):
    settings = {"task.reward": "scoring:vowels", "selection.sharing": "reward", "evaluation.sequences": None}
    settings |= {"generations": 1, "task.evaluation_weights": {"one": 1, "two": 3}}
    run = language.evolved(tmp_path / "run", model, "reward", language.rows(6), **settings)
    (source := tmp_path / "run-project" / "scoring.py").write_text(
        "def vowels(answer, example): return example['bonus'] ** 2 + (example['world'] == 'two')"
    )
    evo.evolve(run, generations=2)
    evo.amend(run, update_code=True)
    source.unlink()
    evo.evolve(run, generations=3)
    rows = support.genealogy(run)
    assert all(1 < row["metric_reward"] < 2 for row in rows[:12])
    assert rows[-1]["metric_reward"] == pytest.approx(0.25 * 5 / 3 + 0.75 * 8 / 3)
    assert evo.replay(run, 11)["equal"] and not verify(run).problems


@pytest.mark.parametrize(
    ("body", "cause"), [("None", "must return a number, not None"), ("1 / 0", r"scoring\.py, line 1")]
)
def test_a_reward_that_goes_wrong_is_named(tmp_path, model, body, cause, monkeypatch):
    monkeypatch.setattr(language, "REWARD", f"def vowels(answer, example): return {body}")
    with pytest.raises(evo.RunFailed, match=cause):
        language.evolved(tmp_path / "run", model, "reward", **{"task.reward": "scoring:vowels"})


def test_no_held_out_prompt_is_trained_on_and_long_examples_are_counted(tmp_path, model):
    examples = [{"prompt": f"ka {n % 10}", "completion": f" ni {n}"} for n in range(30)]
    examples[4:4] = [{"prompt": "tu " * 60, "completion": "a"}] * 2
    with pytest.warns(evo.InputWarning, match="2 of the 32 examples .* too long .* first is line 5"):
        run = language.create(tmp_path / "run", model, examples=examples)
    organism, tokenizer = (
        open_organism(StoredRun(run), torch.device("cpu")),
        AutoTokenizer.from_pretrained(model),
    )

    def prompts(name):
        tokens = organism._task.batch(organism.data[name])[0]
        return {text.partition(" ni")[0] for text in tokenizer.batch_decode(tokens)}

    assert prompts("held_out_0") and not prompts("held_out_0") & prompts("training_0")
    assert len(prompts("held_out_0") | prompts("training_0")) == 10


def test_other_examples_score_a_run_afterwards(tmp_path, model):
    run = language.evolved(tmp_path / "run", model, **BASE_ALONE)
    other = [{"text": "kani tu sa"}]
    expected = support.genealogy(language.evolved(tmp_path / "other", model, examples=other, **BASE_ALONE))[0]
    (found,) = evo.evaluate(run, overrides={"task.data": language.write(tmp_path / "test.jsonl", other)})
    assert found == {"id": 2, "metric_loss": expected["metric_loss"]}


@pytest.mark.parametrize(
    ("settings", "examples", "message"),
    [
        ({"task.corpus": "."}, None, "corpus or data, not both"),
        ({"task.data": "nowhere.jsonl"}, None, "nowhere.jsonl does not exist"),
        ({"task.reward": "match"}, None, "neither exact_match nor"),
        ({"task.reward": "scoring:nothing"}, None, "cannot load the function scoring:nothing"),
        ({"task.reward": "exact_match"}, [{"text": "ka"}], "line 1 has no prompt"),
        ({}, [{"prompt": "ka"}], "line 1 lacks a completion"),
        ({"task.reward": "scoring:vowels"}, [{"prompt": "ka"}], "training needs a completion"),
        ({}, [{"text": "ka " * 99}], "1 of the 1 examples .* too long"),
        ({"task.held_out": 1}, None, "no example left to train on"),
        ({"task.worlds": ["three"]}, None, "task.worlds names three"),
        ({"task.train_weights": {"three": 1}}, None, "names no world"),
        ({"selection.risk": "reward"}, None, "needs the metric 'reward'"),
        ({"ecology.measure": True}, None, "needs a task.corpus"),
        ({"task.adapter.rnak": 1}, None, "nearest known one is task.adapter.rank"),
        ({"task.adapter.modules": ["v_proj", "value"]}, None, "has value, but .* q_proj"),
        ({"task.pretrained": False}, None, "an adapter needs a pretrained model"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, model, settings, examples, message):
    with pytest.raises(evo.InputError, match=message):
        language.create(tmp_path / "run", model, examples=examples, **settings)
    assert not (tmp_path / "run").exists()


def test_a_chat_needs_a_template(tmp_path, model):
    plain = shutil.copytree(model, tmp_path / "plain", ignore=shutil.ignore_patterns("*.jinja"))
    with pytest.raises(evo.InputError, match=r"line 1 cannot be used, as .* no chat template"):
        language.create(tmp_path / "run", plain)


def test_a_limit_under_another_name_is_checked(tmp_path, model):
    shutil.copytree(model, tmp_path / "mpt")
    transformers.MptConfig(max_seq_len=32).save_pretrained(tmp_path / "mpt")
    with pytest.raises(evo.InputError, match="reads at most 32 tokens"):
        language.create(tmp_path / "run", tmp_path / "mpt")


def test_a_run_from_before_these_keys_is_the_same_run_and_cannot_gain_them(tmp_path, model, corpus):
    settings = {"task.model": model, "task.corpus": corpus, "task.context": 32}
    run = evo.create("huggingface", tmp_path / "run", overrides=settings)
    record = json.loads((run / "run.json").read_text())
    for key in ("adapter", "data", "held_out", "reward", "answer_tokens"):
        del record["config"]["task"][key]
    (run / "run.json").write_text(json.dumps(record))
    assert evo.create("huggingface", run, overrides=settings, exist_ok=True) == run
    with pytest.raises(evo.InputError, match=r"cannot change task\.adapter"):
        evo.amend(run, overrides={"task.adapter.rank": 2})


def test_a_template_that_moves_the_system_message_still_learns_the_answer_alone(model):
    tokenizer = AutoTokenizer.from_pretrained(model)
    moved = "{{ messages[0].content if loop.last and m.role == 'user' }}{{ m.content }}"
    tokenizer.chat_template = language.TEMPLATE.replace("in messages", "in messages[1:]").replace(
        "{{ m.content }}", moved
    )
    found = tokenised(tokenizer, [{"role": "system", "content": "lu "}, *chat("ka")], "sa")
    assert tokenizer.decode(found.tokens) == f"u:lu ka{END}a:sa{END}"
    assert tokenizer.decode(np.array(found.tokens)[found.learnt]) == f"sa{END}"


def test_a_model_is_used_without_its_reward_and_never_scored_on_other_data_than_asked(tmp_path, model):
    run = language.evolved(
        tmp_path / "run", model, "reward", generations=0, **{"task.reward": "scoring:vowels"}
    )
    (tmp_path / "run-project" / "data.jsonl").unlink()
    (found,) = evo.evaluate(run, overrides={"task.evaluation_weights": {"two": 1}})
    assert found["metric_reward"] == pytest.approx(found["metric_reward_two"])
    for key, value, cause in (
        ("worlds", ["two"], "does not exist"),
        ("evaluation_weights", {"no": 1}, "no world"),
    ):
        with pytest.raises(evo.InputError, match=cause):
            evo.evaluate(run, overrides={f"task.{key}": value})
    (run / "code" / "scoring.py").write_text("import a_judge_that_is_not_here")
    with pytest.raises(evo.InputError, match=r"scoring\.py"):
        evo.load_model(run)
    (run / "digests.json").write_bytes(StoredRun(run).encoded_digests())  # As if it had always imported that.
    assert evo.load_model(run)(torch.tensor([[1]])).logits.shape == (1, 1, support.VOCABULARY)
