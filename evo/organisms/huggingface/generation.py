"""A model's answers: generating their tokens, and reading those as a user would."""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple

import torch

from evo.organisms.huggingface import library
from evo.organisms.huggingface.chats import END_THINK, TAG, THINK, Template

_GREEDY_BELOW = 1e-6
_QUESTION, _THOUGHT, _ANSWER = "\ufdd5", "\ufdd3", "\ufdd4"


class Answer(NamedTuple):
    text: str
    """As a user would read it."""
    raw: str
    """As the model wrote it, with its reasoning and special tokens."""


def generated(
    model: Any, tokenizer: Any, prompts: Sequence[list[int]], most: int, temperature: float = 0
) -> list[list[int]]:
    """The new tokens after each prompt, up to one that ends a text, and no more than the model can read.

    Of the model's own settings for generation, only those ending tokens count.
    """
    own, longest = model.generation_config, max(map(len, prompts))
    listed = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    endings = sorted({tokenizer.eos_token_id, *listed} - {None})
    drawing = {"do_sample": True, "temperature": float(temperature), "top_k": 0, "top_p": 1.0}
    model.generation_config = type(own)(
        eos_token_id=endings or None, pad_token_id=endings[0] if endings else None
    )
    try:
        with library.quietly():
            texts = model.generate(
                torch.tensor([[0] * (longest - len(one)) + one for one in prompts], device=model.device),
                attention_mask=torch.tensor(
                    [[0] * (longest - len(one)) + [1] * len(one) for one in prompts], device=model.device
                ),
                max_new_tokens=min(most, library.positions(model.config) - longest),
                **(drawing if temperature >= _GREEDY_BELOW else {"do_sample": False}),
            )
    finally:
        model.generation_config = own
    return [list(takewhile(lambda token: token not in endings, text)) for text in texts[:, longest:].tolist()]


class Reader:
    """Takes the reasoning and the template's scaffolding out of an answer in a chat.

    It learns what those look like from how the template writes an answer with reasoning and one without.
    """

    def __init__(self, template: Template) -> None:
        self._template = template
        self._opener, self._closer, self._lead, self._closing = THINK, END_THINK, "", ""
        question, answer = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
        with suppress(ValueError):  # A template that refuses such a chat tells nothing more.
            asked = template.render([question], {}, asking=True)
            before, _, after = template.render([question, answer], {}).partition(_ANSWER)
            self._lead, self._closing = _added(template, asked, before), _first_tag(after)
            thinking = template.render([question, answer | {"reasoning_content": _THOUGHT}], {})
            before, _, after = thinking.partition(_ANSWER)[0].partition(_THOUGHT)
            if after.strip():
                self._closer = _first_tag(after)
                self._opener = _added(template, asked, before) or [THINK, *re.findall(TAG, before)][-1]
        self._lead = self._lead.rpartition(self._closer)[2].strip()

    def read(self, raw: str, asked: str = "", *, is_cut_off: bool = False) -> str:
        """`raw` is what the model wrote after the text `asked`, with its special tokens."""
        opens = raw.lstrip().startswith(self._opener)
        reasons = opens or asked.rstrip().endswith(self._opener)
        if self._closer in raw and (reasons or self._closer != self._template.earlier_ending):
            raw = raw.partition(self._closer)[2].lstrip()
            raw = raw.split(self._lead, 1)[-1] if self._lead else raw
        elif opens or (reasons and is_cut_off):
            return ""
        elif self._lead and raw.lstrip().startswith(self._lead):
            raw = raw.lstrip().removeprefix(self._lead).lstrip()
        return self._template.special.sub("", raw.partition(self._closing)[0] if self._closing else raw)


def _added(template: Template, asked: str, text: str) -> str:
    """Return what the text has after the part that it shares with the generation prompt."""
    opening, text = asked.rpartition(_QUESTION)[2], text.rpartition(_QUESTION)[2]
    return text[template.shared(opening, text) :].strip()


def _first_tag(text: str) -> str:
    tag = re.search(TAG, text)
    return tag[0] if tag else text.strip()
