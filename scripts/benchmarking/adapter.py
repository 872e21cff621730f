"""A birth of the built-in adapter, against a loop that uses PEFT alone."""

import json
import time
from collections.abc import Callable, Iterator

import peft
import torch
import transformers

import evo
from benchmarking.work import Bench, duration, in_turns, ratio, row

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, RANK, SIZE = 3, 4, 8, 2
# All have the same number of tokens, so that neither loop pads.
EXAMPLES = [
    {"prompt": f"Question: what is {n} plus {n}? Answer:", "completion": f" {2 * n}"} for n in range(10, 50)
]


def _bare_loop() -> Callable[[], float]:
    """A function that does a birth's training and evaluation on one model, and returns the seconds."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=RANK, target_modules="all-linear"))
    texts = [
        tokenizer.bos_token + one["prompt"] + one["completion"] + tokenizer.eos_token for one in EXAMPLES
    ]
    tokens = torch.tensor(tokenizer(texts[:BATCH]).input_ids)

    def loss() -> torch.Tensor:
        logits = model(tokens[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def birth() -> float:
        started = time.perf_counter()
        optimizer = torch.optim.AdamW([p for p in model.train().parameters() if p.requires_grad], fused=True)
        for _ in range(STEPS):
            loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            model.eval()
            loss()
        return time.perf_counter() - started

    return birth


def adapter(bench: Bench) -> Iterator[str]:
    (data := bench.folder / "examples.jsonl").write_text("\n".join(map(json.dumps, EXAMPLES)))
    task = {"model": MODEL, "data": data, "batch_size": BATCH, "answer_tokens": 1, "adapter": {"rank": RANK}}
    config = {"organism": "huggingface", "task": task, "population": {"size": SIZE}, "generations": 0}
    config |= {
        "development": {"steps": STEPS},
        "evaluation": {"sequences": BATCH},
        "selection": {"scheme": "rank"},
    }
    run = evo.create(config, bench.folder / "adapter")
    bare, ours = in_turns(bench, _bare_loop(), run, bench.scaled(3, 2))
    yield row("LoRA on SmolLM2-135M, a loop with PEFT alone", duration(bare))
    yield row("… as a birth with `task.adapter`", duration(ours))
    yield ratio("Birth ÷ that loop", ours / bare, at_most=1.15)
