"""A generation on one GPU: here with default settings, and under Ray Tune at its best share of the device.

With `--smoke` everything is tiny and runs on the CPU.
"""

import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch

import actors
import evo
from benchmarking import pbt
from benchmarking.work import Bench, commit_times, duration, per_generation, ratio, row
from evo.trainers.process import wait_for
from tests import support

_EVOLVING = {
    "traits.lr": {"kind": "log", "low": 1e-4, "high": 1e-3},
    "selection.scheme": "truncation",
    "optimizer.inherit": True,
}
_SMOKE = {"population.size": 4, "development.steps": 2, "generations": 1, "resources.device": "cpu"}
_TUNED_GENERATIONS = 2


def resnet(bench: Bench) -> Iterator[str]:
    """Its ten generations, the default, are enough for `resources.compile = "auto"` to try compiling."""
    settings = {"organism": "benchmarking.gpu_models:ResNet", "task.tiny": bench.smoke, "population.size": 8}
    yield from _compared(bench, "ResNet-18", _new_run(bench, {}, _EVOLVING | settings), 4, at_least=1.4)


def gpt(bench: Bench) -> Iterator[str]:
    settings = {"organism": "benchmarking.gpu_models:GPT", "task.tiny": bench.smoke, "population.size": 4}
    run = _new_run(bench, {}, _EVOLVING | settings | {"development.steps": 30, "generations": 2})
    yield from _compared(bench, "GPT of 124M", run, 2, at_least=2)

    subject = pbt.OrganismSubject(run, _device(bench))
    state, rng, births = subject.build(), np.random.default_rng(0), []
    for _ in range(3):
        started = time.perf_counter()
        subject.train(state, rng)
        wait_for(subject.organism.device)
        births.append(time.perf_counter() - started)
    steps, children = subject.organism.config.development.steps, pq.read_table(run / "individuals")[4:]
    bare, ours = min(births) / steps, float(np.median(children["time_train"])) / steps
    del state
    torch.cuda.empty_cache()
    yield row("… a step in a bare loop with torch's defaults; here", f"{duration(bare)}; {duration(ours)}")
    yield ratio("Step ÷ the bare loop's", ours / bare, at_most=1.15)


def lora(bench: Bench) -> Iterator[str]:
    low = {"task.precision": "bfloat16", "task.adapter.base_precision": "bfloat16"}
    task = _language_task(bench) | ({} if bench.smoke else low)
    yield from _compared(
        bench, "LoRA on 360M", _new_run(bench, "adapters", task | {"generations": 1}), 4, at_least=3
    )


def small(bench: Bench) -> Iterator[str]:
    """Sixty generations are enough for `resources.compile = "auto"` to compile these."""
    stacked = _EVOLVING | {"organism": "benchmarking.modules:Transformer", "generations": 60}
    yield from _compared(
        bench,
        "Tiny transformer, K = 64",
        _new_run(bench, {}, stacked | {"population.size": 64}),
        8,
        at_least=15,
    )

    seconds = {}
    for device, generations in (("cpu", 3), ("auto", 60)):
        settings = {"population.size": 256, "generations": generations, "resources.device": device}
        evo.evolve(run := _new_run(bench, "quickstart", settings))
        seconds[device] = per_generation(commit_times(run), 0)
        yield row(f"microgpt, K = 256, on {device}", duration(seconds[device]))
    yield ratio("The host's cores ÷ auto", seconds["cpu"] / seconds["auto"], at_least=2)

    evo.evolve(
        run := _new_run(
            bench,
            {},
            stacked | {"population.size": 2048, "generations": 2, "resources.compile": not bench.smoke},
        )
    )
    table = pq.read_table(run / "individuals", filters=[("generation", "=", 1)])
    yield row("Tiny transformer, K = 2,048", duration(per_generation(commit_times(run), 0)))
    yield row(
        "… of which its steps, with the draws of their batches",
        duration(sum(table["time_train"].to_pylist())),
    )


def _device(bench: Bench) -> str:
    return "cpu" if bench.smoke else "cuda"


def _new_run(bench: Bench, config: Any, settings: Mapping[str, object]) -> Path:
    overrides = {
        "resources.device": "cuda",
        "checkpoint.keep_every": 0,
        **settings,
        **(_SMOKE if bench.smoke else {}),
    }
    return Path(evo.create(config, bench.new_folder(), overrides=overrides))


def _compared(bench: Bench, name: str, run: Path, sharing: int, *, at_least: float) -> Iterator[str]:
    """`sharing` is the number of actors with which Tune was fastest on an H100."""
    subject = pbt.OrganismSubject(run, _device(bench))
    with actors.cluster():
        actors.evolve(run)
        record = evo.open_genealogy(run).record
        layout = pbt.Layout(
            record.config.population.size, 2 if bench.smoke else sharing, not bench.smoke, warm_up=0
        )
        tuned, _ = pbt.timed(subject, _TUNED_GENERATIONS, bench.new_folder(), layout)
    ours = per_generation(commit_times(run), 0)
    yield row(f"{name}, Ray Tune on {layout.actors} actors", duration(tuned))
    yield row(f"… here, {'compiled' if record.compiled else 'not compiled'}", duration(ours))
    yield ratio("Ray Tune ÷ here", tuned / ours, at_least=at_least)


def _language_task(bench: Bench) -> dict[str, object]:
    """Return a model of SmolLM2-360M's shape with random weights, and examples of about 256 tokens."""
    import transformers

    folder, words = bench.new_folder(), 2 if bench.smoke else 64
    shape = (30, 16, 1) if bench.smoke else (960, 2560, 32)
    sizes = dict(zip(("hidden_size", "intermediate_size", "num_hidden_layers"), shape, strict=True))
    heads = {"num_attention_heads": 15, "num_key_value_heads": 5}
    config = transformers.LlamaConfig(vocab_size=49_152, tie_word_embeddings=True, **sizes, **heads)
    with torch.device(_device(bench)):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder / "model"
        )
    support.train_tokenizer(support.write_corpus(folder / "texts")).save_pretrained(folder / "model")
    # This tokenizer takes each digit for a token.
    examples = (
        {"prompt": f"{n}" + "7" * (words - 2), "completion": "1" * 3 * words} for n in range(100, 400)
    )
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, examples)))
    return {"task.model": folder / "model", "task.data": folder / "examples.jsonl"}
