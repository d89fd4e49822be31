"""Lets a worker's envs look only once at a large value that they share, such as a word list."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

Answers = dict[tuple[Any, ...], Any]
_Answer = TypeVar("_Answer")

# To remember the answer about a smaller value would cost as much as to find it again.
LARGE_BYTES = 4096
_answers: Answers | None = None


@contextlib.contextmanager
def remembering(answers: Answers) -> Iterator[None]:
    """No env may have run since the first of these answers was found."""
    global _answers
    _answers = answers
    try:
        yield
    finally:
        _answers = None


def forget() -> None:
    """After a hook of the user's, which may have changed anything."""
    if _answers:
        _answers.clear()


def once(question: Callable[..., _Answer], value: Any, *arguments: Any) -> _Answer:
    """The value is known by its id, so it must be one that an env or a baseline holds."""
    if _answers is None:
        return question(value, *arguments)
    key = question, id(value), *arguments
    if key not in _answers:
        _answers[key] = question(value, *arguments)
    answer: _Answer = _answers[key]
    return answer
