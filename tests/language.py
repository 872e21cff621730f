"""A tiny chat model, examples for it, and small runs of the presets for language models."""

import json
import random

import torch
import transformers

import evo
from evo import presets
from tests import support

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
REWARD = """
import random
random.random()

def vowels(answer, example):
    share = sum(map(answer.count, "aeiou")) / (1 + len(answer))
    return share + example.pop("bonus", 0) + random.random() / 99
"""
TOURNAMENT = {"selection.scheme": "tournament", "es.step": None}
"""For a preset that is an evolution strategy."""
AS_GIVEN = TOURNAMENT | {"task.mix": None, "mutation.weight_sigma": 0, "reproduction.parents": 2}
"""For the preset `merge`: the founders are the given models, and children take from a donor."""


def write_model(folder, corpus, **shape):
    """A Llama with dropout, whose own settings for generation must be ignored."""
    torch.manual_seed(0)
    sizes = (
        support.SHAPE | {"num_hidden_layers": 2, "intermediate_size": 32, "initializer_range": 0.2} | shape
    )
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, attention_dropout=0.1))
    model.generation_config.update(repetition_penalty=9.0, no_repeat_ngram_size=1, num_beams=2)
    model.save_pretrained(folder)
    tokenizer = support.train_tokenizer(corpus)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def chat(*contents):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(contents)]


def rows(count=40):
    words, rng = ["ka", "ni", "tu", "sa", "ri", "lu"], random.Random(0)
    asked = (" ".join(rng.choices(words, k=rng.randint(1, 4))) + str(n) for n in range(count))
    return [
        {"messages": chat(text, "kani " * (1 + n % 2)), "world": ("one", "two")[n % 2], "bonus": n % 3}
        for n, text in enumerate(asked)
    ]


def write(file, examples):
    file.write_text("".join(json.dumps(row) + "\n" for row in examples))
    return file


def create(out, model, preset="adapters", examples=None, **overrides):
    """A user's reward is `scoring:vowels`, beside the config."""
    project = out.with_name(f"{out.name}-project")
    project.mkdir(parents=True, exist_ok=True)
    (project / "scoring.py").write_text(REWARD)
    (project / "run.toml").write_text(presets.text(preset))
    small = {"generations": 2, "population.size": 4, "evaluation.sequences": 3, "task.context": 40}
    small |= {"task.model": model, "task.data": write(project / "data.jsonl", examples or rows())}
    small |= {"task.answer_tokens": 4, "checkpoint.keep_every": 1}
    if preset == "adapters":
        small |= {"development.steps": 3, "traits.lr.initial": [0.005, 0.01], "task.adapter.rank": 2}
    return evo.create(project / "run.toml", out, overrides=small | overrides)


def evolved(out, *given, **overrides):
    run = create(out, *given, **overrides)
    assert evo.evolve(run) == "finished"
    return run
