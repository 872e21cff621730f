"""A file of examples: the loss on their completions, and a reward for the model's own answers."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ecology import InputError
from evo.corpora.examples import Example, held_out_questions, read_examples
from evo.corpora.mixtures import with_world_scores
from evo.errors import warn
from evo.organisms.huggingface import library
from evo.organisms.huggingface.task import IGNORED, Batch, Task, Tokens, mean_loss
from evo.organisms.huggingface.tokens import TooLong, tokenised
from evo.organisms.interface import Arrays

_HELD_OUT = "held_out.json"
_SHOWN = 5


class Examples(Task):
    """An entry of its data is an example's index. Without a column `world`, there is one with no name."""

    def prepare(self, tokenizer: Any, positions: int) -> tuple[Arrays, Tokens]:
        examples = self._read()
        worlds = sorted({one.world for one in examples})
        self.settings.check(self.config, list(filter(None, worlds)))
        # Before any is left out for its length, so that the split does not depend on task.context.
        held = held_out_questions(examples, self.settings.held_out_share, self.config.seed)
        fitting, tokens, learnt, prompt_lengths = zip(
            *self._fitting(examples, tokenizer, positions), strict=True
        )
        examples = list(fitting)
        arrays: dict[str, NDArray[Any]] = {
            "worlds": np.array(worlds),
            "tokens": np.concatenate(tokens),
            "learnt": np.concatenate(learnt),
            "starts": np.cumsum([0, *map(len, tokens)]),
            "prompt_lengths": np.array(prompt_lengths),
            "has_prompt": np.array([bool(one.prompt) for one in examples]),
            "has_completion": np.array([one.completion is not None for one in examples]),
            "has_chats": np.array(any(isinstance(one.prompt, list) for one in examples)),
        }
        sides: dict[tuple[str, bool], list[int]] = {(w, side): [] for w in worlds for side in (False, True)}
        for index, one in enumerate(examples):
            sides[one.world, one.question in held].append(index)
        for index, world in enumerate(worlds):
            if not sides[world, True]:
                raise InputError(f"{self._named(world)} has no example to hold out that is short enough")
            sides[world, True].sort(key=lambda entry: held[examples[entry].question])
            arrays[f"training_{index}"], arrays[f"held_out_{index}"] = (
                np.array(sides[world, side], np.intp) for side in (False, True)
            )
        kept = {
            i: [one.prompt, one.completion, one.fields]
            for i, one in enumerate(examples)
            if one.question in held
        }
        (self.organism.folder / _HELD_OUT).write_text(json.dumps(kept, default=str))
        return arrays, arrays["tokens"]

    def _read(self) -> list[Example]:
        settings, path = self.settings, self.settings.data
        assert path is not None
        examples = read_examples(path, settings.encoding)
        if settings.worlds:
            if unknown := set(settings.worlds) - {one.world for one in examples}:
                raise InputError(
                    f"task.worlds names {min(unknown)}, which is the world of no example of {path}"
                )
            examples = [one for one in examples if one.world in settings.worlds]
        for one in examples:
            if settings.reward and not one.prompt:
                raise InputError(f"{path}: {one.place} has no prompt, which task.reward needs")
            if one.completion is None and settings.reward in (None, "exact_match"):
                last = (
                    "an answer of the assistant's at its end"
                    if isinstance(one.prompt, list)
                    else "a completion"
                )
                raise InputError(f"{path}: {one.place} lacks {last}")
        return examples

    def _fitting(
        self, examples: Sequence[Example], tokenizer: Any, positions: int
    ) -> Iterator[tuple[Example, Tokens, NDArray[np.bool_], int]]:
        """With their tokens, which of those are learnt, and how many are the prompt's."""
        settings, too_long = self.settings, list[tuple[float, str]]()
        room = positions - settings.longest_answer if settings.reward else positions
        for one in examples:
            try:
                found = tokenised(tokenizer, one.prompt, one.completion, settings.context)
            except TooLong:
                too_long.append((math.inf, one.place))
                continue
            except ValueError as error:
                raise InputError(f"{settings.data}: {one.place} cannot be used, as {error}") from None
            if one.completion is not None and not any(found.learnt[1:]):
                raise InputError(f"{settings.data}: {one.place} has no token to predict")
            if len(found.tokens) > settings.context or found.prompt_length > room:
                too_long.append((len(found.tokens), one.place))
            else:
                yield one, np.array(found.tokens, np.int32), np.array(found.learnt, bool), found.prompt_length
        if too_long:
            limit = f"task.context = {settings.context}"
            if room < settings.context:
                limit += f", or leave no room for task.answer_tokens within the model's {positions}"
            longest = max(too_long)[0]
            length = f"{longest:,}" if longest < math.inf else f"over {2 * settings.context:,}"
            message = (
                f"{len(too_long):,} of the {len(examples):,} examples of {settings.data} are too long for "
                f"{limit}. The first is {too_long[0][1]}, and the longest has {length} tokens"
            )
            if len(too_long) == len(examples):
                raise InputError(message)
            warn(f"{message}. They are left out")

    def check(self) -> None:
        super().check()
        config, data = self.config, self.organism.data
        if config.ecology.measure:
            raise InputError("ecology.measure needs a task.corpus, not task.data")
        stages = [None, config.founders, *([config.base] if config.population.inherit == "base" else [])]
        if not any(config.training_in(stage).steps for stage in stages):
            return
        if not self._has_loss:
            raise InputError(
                f"training needs a completion for each example of {self.settings.data}: "
                "add them, or set development.steps = 0"
            )
        shares = self.settings.training_mix(self._all_worlds, {})
        for index, world in enumerate(self._all_worlds):
            if (shares[index] or f"share_{world}" in config.traits) and not len(data[f"training_{index}"]):
                raise InputError(
                    f"{self._named(world)} has no example left to train on: "
                    "it needs two different prompts, and task.held_out below 1"
                )

    def batch(self, drawn: Iterable[Any]) -> Batch:
        """Padding comes last, where a causal model does not see it."""
        data, starts = self.organism.data, self.organism.data["starts"]
        spans = [slice(starts[entry], starts[entry + 1]) for entry in drawn]
        tokens = np.zeros((len(spans), max(span.stop - span.start for span in spans)), np.int32)
        targets = np.full_like(tokens, IGNORED)
        for row, span in enumerate(spans):
            own = tokens[row, : span.stop - span.start] = data["tokens"][span]
            targets[row, : len(own)] = np.where(data["learnt"][span], own, IGNORED)
        return self.tensor(tokens[:, :-1]), self.tensor(targets[:, 1:])

    def evaluate(self, model: Any) -> Mapping[str, Any]:
        entries = {world: self.evaluated(index) for index, world in enumerate(self._all_worlds)}
        losses = {world: self._loss(model, own) for world, own in entries.items() if self._has_loss}
        rewards = {world: self._rewards(model, own) for world, own in entries.items() if self.settings.reward}
        return self._metrics(losses, rewards)

    @property
    def metrics(self) -> list[str]:
        losses = {world: 0.0 for world in self._all_worlds if self._has_loss}
        return list(
            self._metrics(losses, {world: np.zeros(1) for world in self._all_worlds if self.settings.reward})
        )

    @property
    def worlds(self) -> list[str]:
        return list(filter(None, self._all_worlds))

    @cached_property
    def shown(self) -> NDArray[np.intp]:
        """The first few held-out examples that have a prompt, from the worlds in turn."""
        data = self.organism.data
        own = [data[f"held_out_{index}"] for index in range(len(self._all_worlds))]
        ranked = [
            (rank, entry)
            for entries in own
            for rank, entry in enumerate(entries[data["has_prompt"][entries]][:_SHOWN])
        ]
        return np.array([entry for _, entry in sorted(ranked)[:_SHOWN]], np.intp)

    def described(self, entry: int) -> dict[str, str | None]:
        prompt, completion, _ = self._held_out[str(entry)]
        if isinstance(prompt, list):
            prompt = "\n".join(f"{one['role']}: {one['content']}" for one in prompt)
        return {"prompt": prompt, "expected": completion}

    def answers(self, model: Any, entries: NDArray[np.intp]) -> list[str]:
        data, found = self.organism.data, dict[int, str]()
        # Prompts of like length need the least padding.
        by_length = entries[np.argsort(data["prompt_lengths"][entries], kind="stable")]
        for part in self.pieces(by_length, self.settings.batch_size):
            prompts = [
                data["tokens"][data["starts"][e] :][: data["prompt_lengths"][e]].tolist() for e in part
            ]
            answers = library.generated(model, self.tokenizer, prompts, self.settings.longest_answer)
            found |= zip(part, self.tokenizer.batch_decode(answers, skip_special_tokens=True), strict=True)
        return [found[entry] for entry in entries]

    def _loss(self, model: Any, entries: NDArray[np.intp]) -> float:
        total = count = 0.0
        by_length = entries[np.argsort(np.diff(self.organism.data["starts"])[entries], kind="stable")]
        for batch in map(self.batch, self.pieces(by_length, self.settings.batch_size)):
            counted = int((batch[1] != IGNORED).sum())
            total, count = total + float(mean_loss(model, batch)) * counted, count + counted
        return total / count

    def _rewards(self, model: Any, entries: NDArray[np.intp]) -> NDArray[np.float64]:
        rewards, function = [], self.organism.functions.get("reward")
        for entry, answer in zip(entries, self.answers(model, entries), strict=True):
            _, completion, fields = self._held_out[str(entry)]
            if self.settings.reward == "exact_match":
                rewards.append(float(answer.strip() == completion.strip()))
                continue
            assert function is not None
            given = function(answer, json.loads(json.dumps(fields)))  # It may do what it likes with its copy.
            if isinstance(given, str) or not hasattr(given, "__float__"):
                raise TypeError(f"task.reward must return a number, not {given!r:.100}")
            rewards.append(float(given))
            self.organism.heartbeat()
        return np.array(rewards)

    def _metrics(
        self, losses: Mapping[str, float], rewards: Mapping[str, NDArray[np.float64]]
    ) -> dict[str, Any]:
        metrics = (
            with_world_scores(self.settings.loss_metrics(losses), self.config, self.worlds) if losses else {}
        )
        if rewards:
            weights = self.settings.evaluation_mix(self._all_worlds)
            counted = [(own, weight) for own, weight in zip(rewards.values(), weights, strict=True) if weight]
            cases = sum(len(own) for own, _ in counted)
            # Weighted so that their plain mean is the worlds' weighted one.
            scores = np.concatenate([own * (weight * cases / len(own)) for own, weight in counted])
            metrics["reward"] = scores if self.config.selection.sharing == "reward" else scores.mean()
            metrics |= {f"reward_{world}": own.mean() for world, own in rewards.items()}
        return {name: value for name, value in metrics.items() if name not in ("loss_", "reward_")}

    @property
    def _all_worlds(self) -> list[str]:
        return super().worlds

    @property
    def _has_loss(self) -> bool:
        return bool(self.organism.data["has_completion"].all())

    @cached_property
    def _held_out(self) -> dict[str, list[Any]]:
        """By index: the prompt, the completion and the whole row."""
        return dict(json.loads((self.organism.folder / _HELD_OUT).read_bytes()))

    def _named(self, world: str) -> str:
        return f"the world {world!r} of {self.settings.data}" if world else str(self.settings.data)
