"""A file of examples for a language model: texts, prompts with completions, or chats."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ecology import InputError
from evo.corpora.tables import read_rows
from evo.errors import warn

COLUMNS = ("text", "prompt", "completion", "messages", "world")
Chat = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    place: str
    """Such as "line 7"."""
    prompt: str | Chat
    """Empty for a text, which is all completion."""
    completion: str | None
    """Of a chat, the assistant's last message."""
    world: str
    """Empty where the file has no worlds."""
    fields: Mapping[str, Any]
    """The whole row."""

    @property
    def question(self) -> str:
        """Examples that agree in this stay on one side of the split."""
        asked = self.prompt or self.completion or ""
        if isinstance(asked, list):
            asked = next((one["content"] for one in asked if one["role"] == "user"), asked[0]["content"])
        return " ".join(asked.casefold().split())


def read_examples(path: Path, encoding: str | None) -> list[Example]:
    examples = []
    for place, row in read_rows(path, encoding, COLUMNS):
        try:
            examples.append(Example(place, *_parts(row), _text(row, "world").strip(), row))
        except ValueError as error:
            raise InputError(f"{path}: {place} {error}") from None
    if not examples:
        raise InputError(f"{path} has no examples")
    if any(one.world for one in examples) and (lacking := [one for one in examples if not one.world]):
        raise InputError(f"{path}: {lacking[0].place} has no world, though others have")
    spellings: dict[str, str] = {}
    for world in sorted({one.world for one in examples}):
        if (other := spellings.setdefault(world.casefold(), world)) != world:
            warn(f"{path} has the worlds {other!r} and {world!r}, which stay two")
    return examples


def held_out_questions(examples: Sequence[Example], share: float, seed: int) -> dict[str, bytes]:
    """About this share of each world's, each with a random key to sort by. The file's order plays no part."""
    by_world = defaultdict(set)
    for one in examples:
        by_world[one.world].add(one.question)
    keys = {q: hashlib.sha256(f"{seed}/{q}".encode()).digest() for own in by_world.values() for q in own}
    is_held: dict[str, bool] = {}
    # Worlds may have questions in common, and the smallest has the least choice.
    for _, own in sorted(by_world.items(), key=lambda item: (len(item[1]), item[0])):
        wanted = len(own) if share == 1 else max(min(round(share * len(own)), len(own) - 1), 1)
        lacking = wanted - sum(is_held.get(question, False) for question in own)
        undecided = sorted(own - is_held.keys(), key=keys.__getitem__)
        is_held |= {question: rank < lacking for rank, question in enumerate(undecided)}
    return {question: keys[question] for question, held in is_held.items() if held}


def _parts(row: Mapping[str, Any]) -> tuple[str | Chat, str | None]:
    """The prompt and the completion. Raises ValueError with the rest of a sentence about the row."""
    if row.get("messages") not in (None, ""):
        chat = _chat(row["messages"], "messages")
    elif isinstance(row.get("prompt"), list):
        chat, answer = _chat(row["prompt"], "prompt"), row.get("completion")
        if isinstance(answer, list):
            chat += _chat(answer, "completion")
        elif answer := _text(row, "completion"):
            chat.append({"role": "assistant", "content": answer})
    elif (prompt := _text(row, "prompt")).strip():
        return prompt, _text(row, "completion") or None
    elif (text := _text(row, "text")).strip():
        return "", text
    else:
        has = ", ".join(name for name, value in row.items() if value not in (None, "")) or "nothing"
        raise ValueError(f"needs text, a prompt or messages, and has: {has}")
    if chat[-1]["role"] != "assistant":
        return chat, None
    if len(chat) == 1:
        raise ValueError("has no message before the assistant's")
    return chat[:-1], chat[-1]["content"]


def _chat(given: object, column: str) -> Chat:
    """In a CSV file it is JSON."""
    try:
        chat = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        chat = None
    if not (chat and isinstance(chat, list) and all(isinstance(one, dict) for one in chat)):
        raise ValueError(f'needs its {column} as a list such as [{{"role": "user", "content": "Hello"}}]')
    for number, one in enumerate(chat, start=1):
        if not _text(one, "role") or one.get("content") is None:
            raise ValueError(f"lacks the role or the content of message {number}")
    # Parquet gives each message the keys of all.
    present = [{key: value for key, value in one.items() if value is not None} for one in chat]
    return [
        one | {"role": _text(one, "role").strip().lower(), "content": _text(one, "content")}
        for one in present
    ]


def _text(row: Mapping[str, Any], column: str) -> str:
    value = row.get(column)
    if value is None or value != value:  # A missing value, as pandas writes it.
        return ""
    if not isinstance(value, str | int | float):
        raise ValueError(f"has a {type(value).__name__} as its {column}, where text is needed")
    text = value if isinstance(value, str) else json.dumps(value)
    try:
        text.encode()
    except UnicodeError:
        raise ValueError(f"has half of a character (a lone surrogate) in its {column}") from None
    return text
