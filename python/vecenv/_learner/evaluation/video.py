"""Records chosen episodes as MP4 files, with the ffmpeg that imageio-ffmpeg brings."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import shutil
import subprocess
import tempfile
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from vecenv._common import arguments
from vecenv._common.errors import VecEnvError
from vecenv._learner.evaluation.episodes import Episode
from vecenv._learner.evaluation.results import Result
from vecenv._learner.vector_env import AsyncVectorEnv

_log = logging.getLogger("vecenv")
_DEFAULT_FPS = 30


def _find_ffmpeg() -> str:
    try:
        import imageio_ffmpeg
    except ImportError as error:
        raise ImportError("`videos` needs an encoder: pip install imageio-ffmpeg") from error
    return str(imageio_ffmpeg.get_ffmpeg_exe())


def _publish(video: IO[bytes], folder: Path, stem: str) -> Path:
    """Copies it to the first name that is free."""
    part = folder / f".{stem}.{uuid.uuid4().hex}.part"
    try:
        with part.open("xb") as file:
            shutil.copyfileobj(video, file)
            file.flush()
            os.fsync(file)
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        while True:
            path = folder / f"{stem}{next(suffixes)}.mp4"
            with contextlib.suppress(FileExistsError):
                path.touch(exist_ok=False)
                return part.replace(path)
    finally:
        part.unlink(missing_ok=True)


class _Encoder:
    """It writes to a file with no name, so a kill leaves no part of a video behind."""

    def __init__(self, ffmpeg: str, folder: Path, fps: float, shape: tuple[int, ...]) -> None:
        self.shape = shape
        with contextlib.ExitStack() as stack:
            self._video = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            self._messages = stack.enter_context(tempfile.TemporaryFile())
            source = f"-f rawvideo -pix_fmt rgb24 -s {shape[1]}x{shape[0]} -r {fps} -i -"
            # Players want yuv420p, which needs even sides.
            target = "-vf pad=ceil(iw/2)*2:ceil(ih/2)*2 -c:v libx264 -pix_fmt yuv420p -f mp4"
            path = f"/proc/self/fd/{self._video.fileno()}"
            self._process = subprocess.Popen(
                [ffmpeg, "-y", "-v", "error", *source.split(), *target.split(), path],
                stdin=subprocess.PIPE,
                stdout=self._messages,
                stderr=self._messages,
                pass_fds=[self._video.fileno()],
            )
            self._files = stack.pop_all()

    def write(self, frame: np.ndarray[Any, Any]) -> None:
        assert self._process.stdin
        try:
            self._process.stdin.write(frame.tobytes())
        except BrokenPipeError:
            raise self._failure() from None

    def finish(self) -> IO[bytes]:
        self._process.communicate()
        if self._process.returncode:
            raise self._failure()
        return self._video

    def _failure(self) -> VecEnvError:
        status = self._process.wait()
        self._messages.seek(0)
        text = self._messages.read().decode(errors="replace").strip()
        return VecEnvError(f"The video's encoder, ffmpeg, ended with status {status}. {text}")

    def close(self) -> None:
        self._process.kill()
        with self._files, contextlib.suppress(BrokenPipeError), self._process:
            pass
        self._process.wait()


class Videos:
    """Making one checks all that it can, so that no episode runs in vain."""

    def __init__(
        self, envs: AsyncVectorEnv, episodes: Sequence[Episode], chosen: Any, folder: Any
    ) -> None:
        if isinstance(chosen, (str, bytes)) or not isinstance(chosen, Iterable):
            raise TypeError(f"`videos` must be places in `episodes`, such as [0], not {chosen!r}.")
        self._chosen = {arguments.count("videos[i]", index, 0) for index in chosen}
        self._episodes = episodes
        self._indices: dict[int, int] = {}
        self._encoders: dict[int, _Encoder] = {}
        # The envs whose episodes are being recorded.
        self.env_ids = self._indices.keys()
        if not self._chosen:
            return
        if max(self._chosen) >= len(episodes):
            raise ValueError(
                f"`videos` has {max(self._chosen)}, but there are only {len(episodes)} episodes. "
                "It takes places in `episodes`, from 0, and not seeds."
            )
        if envs.render_mode != "rgb_array":
            raise ValueError(
                f'`videos` needs envs with render_mode="rgb_array", not {envs.render_mode!r}.'
            )
        self._ffmpeg = _find_ffmpeg()
        self._fps = float(envs.metadata.get("render_fps") or _DEFAULT_FPS)
        self._folder = Path(os.fsdecode(arguments.folder("video_dir", folder))).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)

    def warn_of_unrecorded(self, scores: Mapping[int, Result]) -> None:
        if done := sorted(i for i in self._chosen & scores.keys() if "video" not in scores[i]):
            _log.warning(
                "Episodes %s have a score already, and get no video. To record them, delete their "
                "lines in the results file.",
                done,
            )

    def begin(self, env: int, index: int) -> None:
        if index in self._chosen:
            self._indices[env] = index

    def add_frames(self, frames: Mapping[int, Any]) -> None:
        for env, rendered in frames.items():
            frame = np.asarray(rendered)
            if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3:
                raise ValueError(
                    f"A video needs uint8 frames of shape (height, width, 3), but env {env} "
                    f"rendered {frame.dtype} of shape {frame.shape}."
                )
            if env not in self._encoders:
                self._encoders[env] = _Encoder(self._ffmpeg, self._folder, self._fps, frame.shape)
            if frame.shape != (first := self._encoders[env].shape):
                raise ValueError(f"Env {env}'s frames changed from {first} to {frame.shape}.")
            self._encoders[env].write(frame)

    def finish(self, env: int) -> str:
        """Returns the path of the whole file."""
        index = self._indices[env]
        stem = f"episode-{index}-seed-{self._episodes[index].seed}"
        return str(_publish(self._encoders[env].finish(), self._folder, stem))

    def discard(self, env: int) -> None:
        self._indices.pop(env, None)
        if encoder := self._encoders.pop(env, None):
            encoder.close()

    def close(self) -> None:
        for env in list(self._indices):
            self.discard(env)
