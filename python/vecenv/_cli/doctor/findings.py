"""What a check reports."""

from __future__ import annotations

from typing import Any, Literal

Status = Literal["ok", "warning", "problem", "unknown"]


class Finding:
    """`facts` are the summary's figures, for programs."""

    def __init__(self, status: Status, summary: str, advice: str = "", /, **facts: Any) -> None:
        self.status = status
        self.summary = summary
        self.advice = advice
        self.facts = facts

    def as_data(self) -> dict[str, Any]:
        words = {"status": self.status, "summary": self.summary, "advice": self.advice or None}
        return {**words, **self.facts}


Findings = dict[str, Finding]
