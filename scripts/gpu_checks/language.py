"""LoRA on a language model of SmolLM2-135M's shape. Its weights are random, so nothing is downloaded."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
import transformers

import evo
from gpu_checks.trial import Findings, Trial, are_equal, individuals, pace, risks

FULL = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
TINY = {"vocab_size": 384, "hidden_size": 18, "intermediate_size": 16, "num_hidden_layers": 1}
"""For a trial of this script on the CPU."""


def language(trial: Trial) -> Findings:
    steps = max(trial.steps // 20, 1)
    task = {"task.model": _model(trial), "task.data": _examples(trial.folder), "task.answer_tokens": 4}
    task |= {"generations": 1, "population.size": 2, "evaluation.sequences": 4}

    def adapters(name: str, more: dict[str, object]) -> pa.Table:
        return trial.evolved(name, "adapters", task | {"development.steps": steps} | more)

    low = {"task.precision": "bfloat16", "task.adapter.base_precision": "bfloat16"}
    for name, settings in {"float32": {}, "bfloat16": low}.items():
        table = adapters(name, settings)
        yield f"LoRA in {name}: {pace(table, steps)}"
        yield f"LoRA in {name} lowers the loss", risks(table)[1].mean() < risks(table)[0].mean()
        yield "and its replay is equal", evo.replay(trial.folder / name, 3)["equal"]
    fast = adapters("fast", low | {"resources.deterministic": False})
    yield f"… with resources.deterministic = false: {pace(fast, steps)}"

    task["development.steps"] = 0
    strategy = task | {"population.size": 4, "task.reward": "exact_match"}
    twins = (trial.evolved(name, "reward", strategy) for name in ("reward", "reward again"))
    yield "two evolution strategies on its answers are bit-identical", are_equal(*twins)
    adapted = [f"{trial.folder / 'float32'}:{who}" for who in (0, 1)]
    merged = trial.evolved("merge", "merge", task | {"founders.checkpoints": adapted, "task.held_out": 0.1})
    gap = np.abs(risks(merged)[0] - risks(individuals(trial.folder / "float32"))[0]).max()
    yield f"adapters keep their losses as the founders of a merge (gap {gap:.1e})", gap < 1e-3


def _model(trial: Trial) -> Path:
    shape = (FULL if trial.device == "cuda" else TINY) | {"num_attention_heads": 9, "num_key_value_heads": 3}
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**shape, attention_dropout=0.1, tie_word_embeddings=True)
    for part in (transformers.LlamaForCausalLM(config), transformers.ByT5Tokenizer()):
        part.save_pretrained(trial.folder / "model")
    return trial.folder / "model"


def _examples(folder: Path) -> Path:
    """Of about 500 tokens, as a byte is one."""
    rows = ({"prompt": f"Say {n} often:", "completion": f" {n}" * 120} for n in range(100, 200))
    (folder / "examples.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return folder / "examples.jsonl"
