"""Rewards for a language model's answers to sums. Each example has the column `sum`."""

import re


def right(answer, example):
    return re.findall(r"\d+", answer)[-1:] == [str(example["sum"])]


def short_and_right(answer, example):
    return right(answer, example) - len(answer) / 20
