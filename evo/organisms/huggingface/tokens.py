"""From an example to its tokens, and which of them are learnt."""

from dataclasses import dataclass
from typing import Any

from evo.corpora.examples import Chat
from evo.organisms.huggingface import library

_BREAK = "\U0010fffd"
"""Of private use. It parts a special token that a message spells out, which then stays text."""


@dataclass(frozen=True)
class Tokenised:
    tokens: list[int]
    learnt: list[bool]
    prompt_length: int


def tokenised(tokenizer: Any, prompt: str | Chat, completion: str | None) -> Tokenised:
    """The prompt is encoded alone, as it is when the model answers it. Raises ValueError."""
    if isinstance(prompt, list):
        parts = _chat_parts(tokenizer, prompt, completion)
    else:
        closing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        answer = [] if completion is None else library.encoded(tokenizer, completion) + closing
        parts = [(library.opening(tokenizer) + library.encoded(tokenizer, prompt), False), (answer, True)]
    tokens = [token for part, _ in parts for token in part]
    learnt = [is_learnt for part, is_learnt in parts for _ in part]
    return Tokenised(tokens, learnt, len(tokens) - len(parts[-1][0]))


def _chat_parts(tokenizer: Any, prompt: Chat, completion: str | None) -> list[tuple[list[int], bool]]:
    """The assistant's messages are learnt. The last part is the completion."""
    if not tokenizer.chat_template:
        raise ValueError(
            "it is a chat, and the model's tokenizer has no chat template: use prompt and completion"
        )
    chat = [*prompt, *([] if completion is None else [{"role": "assistant", "content": completion}])]
    chat = [one | {"content": _broken_up(tokenizer, one["content"])} for one in chat]

    def text(count: int, asking: bool) -> str:
        try:
            return str(
                tokenizer.apply_chat_template(chat[:count], tokenize=False, add_generation_prompt=asking)
            )
        except Exception as error:  # A template may raise what it likes.
            raise ValueError(f"the model's chat template refuses it: {error}") from error

    asked, done, parts = text(len(prompt), True), 0, []
    for turn in (turn for turn in range(1, len(prompt)) if chat[turn]["role"] == "assistant"):
        before, after = text(turn, True), text(turn + 1, False)
        # Some templates write a turn otherwise once others follow it. It then stays part of the prompt.
        if asked.startswith(after) and after.startswith(before) and len(before) >= done:
            parts += [(asked[done : len(before)], False), (after[len(before) :], True)]
            done = len(after)
    whole = asked if completion is None else text(len(chat), False)
    start = len(asked)
    if not whole.startswith(
        asked
    ):  # As where the system's message goes into the last turn, if it is a user's.
        chat[-1] = chat[-1] | {"content": _BREAK * 2}
        start = text(len(chat), False).find(_BREAK * 2)
        if start < 0:
            raise ValueError("the model's chat template leaves its answer out")
    parts += [(asked[done:], False), (whole[start:], True)]
    return [(_with_special_tokens(tokenizer, part), is_learnt) for part, is_learnt in parts]


def _broken_up(tokenizer: Any, content: str) -> str:
    for token in tokenizer.added_tokens_decoder.values():
        if token.special:
            content = content.replace(token.content, token.content[0] + _BREAK + token.content[1:])
    return content


def _with_special_tokens(tokenizer: Any, text: str) -> list[int]:
    pieces = (
        tokenizer.encode(piece, add_special_tokens=False, verbose=False) for piece in text.split(_BREAK)
    )
    return [token for piece in pieces for token in piece]
