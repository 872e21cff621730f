"""Which examples of `task.data` a run takes, and their tokens."""

import math
from collections.abc import Sequence

from ecology import InputError
from evo.corpora.examples import Example, read_examples
from evo.errors import warn
from evo.organisms.huggingface.settings import HuggingFaceSettings
from evo.organisms.huggingface.tokens import Encoder, Tokenised, TooLong

_LONGEST_BY_DEFAULT = 2**17
"""Recurrent models have no limit, but a tokenizer's memory has."""


def chosen_examples(settings: HuggingFaceSettings, *, has_template: bool) -> list[Example]:
    """Return the examples of `task.worlds`. Each has what the run's reward needs."""
    path, columns = settings.data, settings.columns.model_dump(exclude_none=True) if settings.columns else {}
    assert path is not None
    has_reward = settings.reward not in (None, "exact_match")
    examples = read_examples(
        path, settings.encoding, columns, has_template=has_template, has_reward=has_reward
    )
    if settings.worlds:
        if unknown := set(settings.worlds) - {one.world for one in examples}:
            raise InputError(f"task.worlds names {min(unknown)}, which is the world of no example of {path}")
        examples = [one for one in examples if one.world in settings.worlds]
    if settings.template_options and not any(isinstance(one.prompt, list) for one in examples):
        raise InputError(f"task.template_options is for chats, and {path} has none")
    for one in examples:
        if settings.reward and not one.prompt:
            raise InputError(f"{path}: {one.place} has no prompt, which task.reward needs")
        if one.completion is not None or has_reward:
            continue
        if isinstance(one.prompt, str):
            has = ", ".join(one.fields)
            raise InputError(
                f"{path}: {one.place} lacks a completion. It has {has}: task.columns can name one"
            )
        if settings.reward or not any(m["role"] == "assistant" and m.get("weight", 1) for m in one.prompt):
            raise InputError(f"{path}: {one.place} lacks an answer of the assistant's to learn at its end")
    return examples


def fitting_examples(
    examples: Sequence[Example], encoder: Encoder, settings: HuggingFaceSettings, positions: int
) -> list[tuple[Example, Tokenised]]:
    """Return those that are short enough, with their tokens. The model reads at most `positions`."""
    context = settings.context or min(positions, _LONGEST_BY_DEFAULT)
    # An answer that is as long as a completion fits wherever its example does.
    room = positions - (settings.longest_answer if settings.reward and not settings.answers_fit else 1)
    fitting, too_long = [], list[tuple[float, str]]()
    for one in examples:
        try:
            encoded = encoder.encode(one, context)
        except TooLong:
            too_long.append((math.inf, one.place))
            continue
        except ValueError as error:
            raise InputError(f"{settings.data}: {one.place} cannot be used, as {error}") from None
        if one.completion is not None and not encoded.learnt[1:].any():
            raise InputError(f"{settings.data}: {one.place} has no token to predict")
        if len(encoded.tokens) > context or len(encoded.prompt) > room:
            too_long.append((max(len(encoded.tokens), len(encoded.prompt)), one.place))
        else:
            fitting.append((one, encoded))
    if not too_long:
        return fitting
    limit = f"the model's {context:,} tokens" if context == positions else f"task.context = {context}"
    if settings.reward and room < context:
        limit += f", or leave no room for task.answer_tokens within the model's {positions}"
    longest = max(too_long)[0]
    length = f"{longest:,}" if longest < math.inf else f"over {2 * context:,}"
    message = (
        f"{len(too_long):,} of the {len(examples):,} examples of {settings.data} are too long for {limit}. "
        f"The first is {too_long[0][1]}, and the longest has {length} tokens"
    )
    if not fitting or len(too_long) > round(settings.left_out_share * len(examples)):
        remedies = ["raise task.context" if context < positions else "shorten them"]
        share = math.ceil(100 * len(too_long) / len(examples)) / 100
        remedies += [f"set task.leave_out = {share} to go on without them"] if fitting else []
        raise InputError(f"{message}: {', or '.join(remedies)}")
    warn(f"{message}. They are left out")
    return fitting
