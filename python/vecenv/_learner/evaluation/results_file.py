"""The file of JSON lines that an evaluation appends to, and resumes from.

Each line names the format and the list of episodes, so any of them may be deleted or moved.
"""

from __future__ import annotations

import errno
import fcntl
import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from vecenv._learner.evaluation.episodes import Episode
from vecenv._learner.evaluation.json_values import canonical, readable
from vecenv._learner.evaluation.results import Result, failure

# A change to the keys, to their meanings or to `canonical` needs a new version.
_FORMAT = 1
_LINE_START = '{"vecenv_results": '
_SCORE_TYPES = {"return": (float, int), "length": (int,), "terminated": (bool,), "info": (dict,)}
# Some file systems leave zeros where a write was under way when the power failed.
_BLANKS = " \t\r\n\0"
_NOT_BLANK = re.compile(f"[^{_BLANKS}]")
_CUT_TOKEN = re.compile(r'"([^"\\]|\\.?)*|[\w.+\\-]*')
_OTHER_FILE = "Give `results` another file"
_INTEGER_KEYS = ("vecenv_results", "episode", "length")


def _is_torn(rest: str) -> bool:
    """Whether the end of a file is one of our lines, cut short. An editor may have ended it."""
    rest = rest.rstrip(_BLANKS)
    try:
        json.loads(rest)
    except json.JSONDecodeError as error:
        is_ours = len(rest.splitlines()) == 1 and _LINE_START.startswith(rest[: len(_LINE_START)])
        # A mistake that is not in the last token is a person's.
        return is_ours and _CUT_TOKEN.fullmatch(rest, error.pos) is not None
    return False


class ResultsFile:
    def __init__(
        self, path: str | os.PathLike[str], episodes: Sequence[Episode], max_steps: int | None
    ) -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"`results` must be a path or None, not {path!r}.")
        self._path = Path(path).expanduser().absolute()
        if self._path.exists() and not self._path.is_file():
            raise ValueError(f"`results` must name a regular file, which {self._path} is not.")
        self._episodes = episodes
        self._common = {
            "vecenv_results": _FORMAT,
            "episodes_hash": hashlib.sha256(canonical(episodes)).hexdigest()[:16],
            "max_steps": max_steps,
        }
        self._outcomes: dict[int, Result] = {}
        self._open()

    def scores(self) -> dict[int, Result]:
        """The outcomes that are not failures, by their episodes' places."""
        return {index: own for index, own in self._outcomes.items() if "error" not in own}

    def append(self, index: int, outcome: Result) -> None:
        if self._was_changed():
            # Somebody has saved it from an editor, which may have lacked the latest lines.
            scores = self.scores()
            self.close()
            self._open()
            for missing in sorted(scores.keys() - self.scores().keys()):
                self._write(missing, scores[missing])
        self._write(index, outcome)

    def close(self) -> None:
        if not self._file.closed:
            with self._file:
                # A child that the policy forked would otherwise keep the lock.
                fcntl.flock(self._file, fcntl.LOCK_UN)
                os.fsync(self._file)

    def _was_changed(self) -> bool:
        try:
            named = self._path.stat()
        except FileNotFoundError:
            return True
        is_same = os.path.samestat(named, os.fstat(self._file.fileno()))
        return not is_same or named.st_size != self._file.tell()

    def _write(self, index: int, outcome: Result) -> None:
        seed, options = self._episodes[index]
        own = {"episode": index, "seed": seed, "options": readable(options)}
        self._file.write(json.dumps({**self._common, **own, **outcome}).encode() + b"\n")
        self._file.flush()
        self._outcomes[index] = outcome

    def _open(self) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._file: BinaryIO = self._path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._read()
        except BaseException as error:
            self._file.close()
            if isinstance(error, BlockingIOError):
                message = "Another evaluation is writing to this file"
                raise BlockingIOError(errno.EAGAIN, message, str(self._path)) from None
            raise

    def _read(self) -> None:
        """Changes nothing until all has been accepted. Then it makes the end fit to append to."""
        self._file.seek(0)
        data = self._file.read()
        try:
            text = data.decode("utf-8-sig")
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise self._refusal(line, "is not UTF-8 text", "Save the file as UTF-8") from None
        self._outcomes, end = {}, 0
        for line, record, end in self._records(text):  # noqa: B007
            self._adopt(line, record)
        if not end and text.startswith("\0"):
            raise self._refusal(1, "is not JSON", _OTHER_FILE)
        if torn := _NOT_BLANK.search(text, end):
            self._file.truncate(len(data) - len(text[torn.start() :].encode()))
            self._file.seek(0, os.SEEK_END)
            text = text[: torn.start()]
        if text and not text.endswith("\n"):
            self._file.write(b"\n")

    def _records(self, text: str) -> Iterator[tuple[int, Any, int]]:
        """Each value, between its line number and its end. A formatter may have given it several
        lines."""
        decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
        while found := _NOT_BLANK.search(text, end):
            line, start = line + text.count("\n", start, found.start()), found.start()
            try:
                record, end = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                if _is_torn(text[start:]):
                    return
                place = f"line {error.lineno}, column {error.colno}"
                raise self._refusal(line, f"is not JSON ({error.msg}: {place})") from None
            yield line, record, end

    def _adopt(self, line: int, record: Any) -> None:
        if not (isinstance(record, dict) and "vecenv_results" in record):
            raise self._refusal(line, "is not a result of `vecenv.evaluate`", _OTHER_FILE)
        for key in _INTEGER_KEYS:
            # To JSON, and so to some tools, 1.0 is 1.
            if type(record.get(key)) is float and record[key].is_integer():
                record[key] = int(record[key])
        self._check_origin(line, record)
        index = record.get("episode")
        if type(index) is not int or not 0 <= index < len(self._episodes):
            raise self._refusal(line, f'has {index!r} for "episode"')
        if record.get("seed") != (seed := self._episodes[index].seed):
            raise self._refusal(line, f'has {record.get("seed")!r} for "seed", and not {seed}')
        if record.get("error") is not None:
            self._outcomes.setdefault(index, failure(str(record["error"])))
            return
        for key, types in _SCORE_TYPES.items():
            if type(record.get(key)) not in types:
                raise self._refusal(line, f'has {record.get(key)!r} for "{key}"')
        outcome = {key: record[key] for key in (*_SCORE_TYPES, "returns", "video") if key in record}
        outcome["return"] = float(outcome["return"])
        earlier = self._outcomes.get(index, outcome)
        if "error" not in earlier and earlier != outcome:
            raise self._refusal(line, f"has a second, different result for episode {index}")
        self._outcomes[index] = outcome

    def _check_origin(self, line: int, record: Any) -> None:
        version = record["vecenv_results"]
        if type(version) is not int or version < 1:
            raise self._refusal(line, f'has {version!r} for "vecenv_results"')
        if version > _FORMAT:
            fact = f"has format {version}, but this vecenv reads up to {_FORMAT}"
            raise self._refusal(line, fact, "Upgrade vecenv")
        if record.get("episodes_hash") != self._common["episodes_hash"]:
            fact = "is from another list of episodes: their number, order, seeds or options differ"
            raise self._refusal(line, fact, _OTHER_FILE)
        if (theirs := record.get("max_steps")) != (ours := self._common["max_steps"]):
            raise self._refusal(line, f"is from max_steps={theirs!r}, not {ours}", _OTHER_FILE)

    def _refusal(self, line: int, fact: str, hint: str = "Correct or delete it") -> ValueError:
        return ValueError(f"Line {line} of {self._path} {fact}. {hint}. The file was not changed.")
