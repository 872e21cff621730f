"""From an example to its tokens, and which of them are learnt."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from evo.corpora.examples import Chat
from evo.organisms.huggingface import library

_BREAK = "\U0010fffd"
"""Of private use. It parts a special token that a message spells out, which then stays text."""

Render = Callable[[Chat, bool], str]
"""It writes messages through the chat template, with or without the opening of the assistant's answer."""


class TooLong(ValueError):
    """The example is far past the limit, so it was not tokenised to its end."""


@dataclass(frozen=True)
class Tokenised:
    tokens: list[int]
    learnt: list[bool]
    prompt_length: int


def tokenised(tokenizer: Any, prompt: str | Chat, completion: str | None, most: int = 2**31) -> Tokenised:
    """The prompt is encoded alone, as it is when the model answers it.

    Raises ValueError, and TooLong for a long text that has far more than `most` tokens.
    """
    if isinstance(prompt, list):
        parts = _chat_parts(tokenizer, prompt, completion, most)
    else:
        _check_length(tokenizer, prompt + (completion or ""), most)
        closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        answer = [] if completion is None else library.encoded(tokenizer, completion) + closing
        parts = [(library.opening(tokenizer) + library.encoded(tokenizer, prompt), False), (answer, True)]
    tokens = [token for part, _ in parts for token in part]
    learnt = [is_learnt for part, is_learnt in parts for _ in part]
    return Tokenised(tokens, learnt, len(tokens) - len(parts[-1][0]))


def _check_length(tokenizer: Any, text: str, most: int) -> None:
    """Count a long text's tokens in pieces, as the whole might take all the memory."""
    if len(text) <= library.PIECE:
        return
    counts = (len(_with_special_tokens(tokenizer, piece)) for piece in library.pieces(text))
    if any(count > 2 * most for count in itertools.accumulate(counts)):  # Each cut may add a few.
        raise TooLong(f"it has more than {most:,} tokens")


def _chat_parts(
    tokenizer: Any, prompt: Chat, completion: str | None, most: int
) -> list[tuple[list[int], bool]]:
    """The assistant's messages are learnt. The last part is the completion."""
    if not tokenizer.chat_template:
        raise ValueError(
            "it is a chat, and the model's tokenizer has no chat template: use prompt and completion"
        )
    chat = [*prompt, *([] if completion is None else [{"role": "assistant", "content": completion}])]
    special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
    chat = [one | {"content": _broken_up(one["content"], special)} for one in chat]

    def render(messages: Chat, asking: bool) -> str:
        try:
            return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=asking))
        except Exception as error:  # A template may raise what it likes.
            raise ValueError(f"the model's chat template refuses it: {error}") from error

    asked = render(chat[: len(prompt)], True)
    whole = asked if completion is None else render(chat, False)
    start = len(asked)
    # As where the system's message goes into the last turn, if that is a user's.
    if not whole.startswith(asked):
        start = render([*chat[:-1], chat[-1] | {"content": _BREAK * 2}], False).find(_BREAK * 2)
        if start < 0:
            raise ValueError("the model's chat template leaves its answer out")
    _check_length(tokenizer, asked + whole[start:], most)
    done, parts = 0, []
    for begin, end in _earlier_answers(render, chat[: len(prompt)], asked):
        parts += [(asked[done:begin], False), (asked[begin:end], True)]
        done = end
    parts += [(asked[done:], False), (whole[start:], True)]
    return [(_with_special_tokens(tokenizer, part), is_learnt) for part, is_learnt in parts]


def _earlier_answers(render: Render, prompt: Chat, asked: str) -> Iterator[tuple[int, int]]:
    """Yield where each message of the assistant's begins and ends in `asked`, the whole prompt's text.

    Some templates write a turn otherwise once others follow it. It then stays part of the prompt.
    """
    turns = [turn for turn in range(1, len(prompt)) if prompt[turn]["role"] == "assistant"]
    if not turns:
        return
    first = prompt[: turns[0] + 1]
    first_text, done, last_found = render(first, False), 0, None
    for previous, turn in itertools.pairwise([0, *turns]):
        span = None
        # To render all that precedes each turn takes quadratic time. So a turn is rendered as if it came
        # second, and its text must then be what the whole prompt has next.
        if previous:
            with suppress(ValueError):  # The template may refuse the shortened chat.
                short = first + prompt[previous + 1 : turn + 1]
                later = render(short + prompt[turn + 1 : turn + 2], True)
                if not (found := _last_answer(render, short, later)):
                    continue
                exchange, shift = later[len(first_text) : found[1]], done - len(first_text)
                if (
                    last_found == previous
                    and later.startswith(first_text)
                    and asked.startswith(exchange, done)
                ):
                    span = found[0] + shift, found[1] + shift
        span = span or _last_answer(render, prompt[: turn + 1], asked)
        if span and span[0] >= done:
            yield span
            done, last_found = span[1], turn


def _last_answer(render: Render, chat: Chat, longer: str) -> tuple[int, int] | None:
    """Return where the chat's last message lies in the text of a longer chat, if that has it unchanged."""
    before, after = render(chat[:-1], True), render(chat, False)
    return (len(before), len(after)) if longer.startswith(after) and after.startswith(before) else None


def _broken_up(content: str, special: list[str]) -> str:
    for token in special:
        content = content.replace(token, token[0] + _BREAK + token[1:])
    return content


def _with_special_tokens(tokenizer: Any, text: str) -> list[int]:
    pieces = (
        tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in text.split(_BREAK)
    )
    return [token for piece in pieces for token in piece]
