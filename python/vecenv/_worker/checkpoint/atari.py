"""The adapter for Atari's emulator.

The emulator's own saved state lacks the screen, and the last action that it accepted, which sticky
actions repeat. Neither can be set, and the action cannot be read. So a checkpoint also holds a
state from some frames earlier, the anchor, and the calls since, which a restore makes again.
"""

from __future__ import annotations

import contextlib
import math
import re
import zlib
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from vecenv._worker.checkpoint.adapters import Adapter, require
from vecenv._worker.checkpoint.attributes import dict_of, layers_of

# A call is one of these and two numbers.
_ACT, _RESET, _SET_RAM = range(3)
_NOOP = (_ACT, 0, 1.0)
_ACTIONS, _RAM_BYTES = 18, 128
# An anchor costs about as much as a frame.
_ANCHOR_FRAMES = 64
# They draw the screen anew, even in a game that draws half of it in each frame.
_MIN_FRAMES = 8
# The chance that the emulator refuses every action in the frames that are repeated.
_DOUBT = 1e-12
_CALLED_OFTEN = (
    *("cloneState", "game_over", "game_truncated", "getEpisodeFrameNumber", "getFrameNumber"),
    *("getRAM", "getScreenGrayscale", "getScreenRGB", "lives"),
)


def is_emulator(kind: type) -> bool:
    return hasattr(kind, "cloneState") or kind.__name__ == "ALEInterface"


def _bytes_of(state: Any) -> bytes:
    data = state.__getstate__()
    # Which it is depends on ale-py's release.
    return bytes(data[0] if type(data) is tuple else data)


def _cartridge_of(state: bytes) -> bytes:
    """The MD5 of the game's ROM."""
    return bytes(re.findall(rb"[0-9a-f]{32}", state[:128])[0])


def _settings_of(ale: Any) -> tuple[Any, ...]:
    numbers = map(ale.getInt, ("frame_skip", "max_num_frames_per_episode"))
    return ale.getFloat("repeat_action_probability"), ale.getBool("color_averaging"), *numbers


class _History(NamedTuple):
    anchor: Any
    before: list[Any]  # the last actions before the anchor, one of which was sticking
    calls: list[Any]  # those since


class Recorder:
    """Stands in for an `ALEInterface`, and keeps the last calls that moved it."""

    __slots__ = (*_CALLED_OFTEN, "_earlier", "_frames", "_is_known", "_now", "emulator", "reach")

    def __init__(self, emulator: Any) -> None:
        self.emulator = emulator
        for name in _CALLED_OFTEN:
            if hasattr(emulator, name):
                setattr(self, name, getattr(emulator, name))
        self.start_history(_History(emulator.cloneState(include_rng=True), [], []))

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "emulator"), name)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For `isinstance`."""
        return type(self.emulator)

    def start_history(self, history: _History | None = None, is_known: bool = True) -> None:
        """`is_known` is false if the screen and the sticky action do not follow from it."""
        stickiness = self.emulator.getFloat("repeat_action_probability")
        # After so many frames, the screen and the sticky action owe nothing to earlier ones.
        self.reach: int = max(
            _MIN_FRAMES, math.ceil(math.log(_DOUBT, stickiness)) if 0 < stickiness < 1 else 0
        )
        self._now: _History = history or self._history_from_here()
        weights = {_ACT: 1, _RESET: self.reach, _SET_RAM: 0}
        self._frames = sum(weights[call[0]] for call in self._now.calls)
        self._earlier: _History | None = None
        self._is_known = is_known

    def history(self) -> tuple[_History, bool]:
        """The shortest that is enough, and whether the screen and the sticky action follow."""
        now, earlier = self._now, self._earlier
        if self._frames >= self.reach or not earlier:
            return now, self._is_known or self._frames >= self.reach
        return earlier._replace(calls=earlier.calls + now.calls), True

    def _history_from_here(self) -> _History:
        actions = [call for call in self._now.before + self._now.calls if call[0] == _ACT]
        return _History(self.emulator.cloneState(include_rng=True), actions[-self.reach :], [])

    def _set_anchor(self) -> None:
        self._earlier, self._now, self._frames = self._now, self._history_from_here(), 0

    def act(self, action: Any, *strength: Any, **named: Any) -> Any:
        if self._frames >= _ANCHOR_FRAMES and self._frames >= self.reach:
            self._set_anchor()
        if named:
            strength += (named.pop("paddle_strength"),)
        reward = self.emulator.act(action, *strength)
        self._now.calls.append((_ACT, action, float(strength[0]) if strength else 1.0))
        self._frames += 1
        return reward

    def reset_game(self) -> None:
        self._set_anchor()
        self.emulator.reset_game()
        self._now.calls.append((_RESET, 0, 0))
        self._frames = self.reach

    def setRAM(self, index: int, value: int) -> None:
        self.emulator.setRAM(index, value)
        self._now.calls.append((_SET_RAM, int(index), int(value)))

    def loadROM(self, rom: Any) -> None:
        self.emulator.loadROM(rom)
        self.start_history()

    def setMode(self, mode: int) -> None:
        self.emulator.setMode(mode)
        self.start_history(is_known=False)

    def setDifficulty(self, difficulty: int) -> None:
        self.emulator.setDifficulty(difficulty)
        self.start_history(is_known=False)

    def restoreState(self, state: Any) -> None:
        self.emulator.restoreState(state)
        self.start_history(is_known=False)

    def restoreSystemState(self, state: Any) -> None:
        self.emulator.restoreSystemState(state)
        self.start_history(is_known=False)


def start_recording(env: Any) -> None:
    """Puts a Recorder wherever the env or one of its wrappers holds the emulator."""
    layers = layers_of(env)
    emulator: Any = dict_of(layers[-1]).get("ale")
    if not type(emulator).__module__.startswith("ale_py"):
        return
    # A release that lacks what this needs gets no adapter either.
    with contextlib.suppress(Exception):
        recorder, is_new = Recorder(emulator), not emulator.getFrameNumber()
        for layer in layers:
            names = [name for name, own in vars(layer).items() if own is emulator]
            vars(layer).update(dict.fromkeys(names, recorder))
            if type(layer) is gymnasium.wrappers.AtariPreprocessing and is_new:
                # They start as uninitialised memory, which no restore could put back.
                for screen in layer.obs_buffer:
                    screen.fill(0)


def _pack(calls: list[Any]) -> bytes:
    rows = [(kind, getattr(first, "value", first), second) for kind, first, second in calls]
    return np.array(rows, "<f8").tobytes()


def _unpack(data: bytes) -> list[Any]:
    """It checks them, since the emulator ends the process on an action that it does not know."""
    limits = {_ACT: _ACTIONS, _RESET: 1, _SET_RAM: _RAM_BYTES}
    rows = np.frombuffer(data, "<f8").reshape(-1, 3).tolist()
    calls = [(int(kind), int(first), second) for kind, first, second in rows]
    for kind, first, second in calls:
        if not 0 <= first < limits[kind] or (kind == _SET_RAM and not 0 <= second < 256):
            raise ValueError(f"the emulator takes no call {kind, first, second}")
    return calls


def _repeat(emulator: Any, calls: list[Any]) -> None:
    for kind, first, second in calls:
        if kind == _ACT:
            # Older releases take no strength.
            emulator.act(first, *(() if second == 1 else (second,)))
        elif kind == _RESET:
            emulator.reset_game()
        else:
            emulator.setRAM(first, int(second))


class _Saved(NamedTuple):
    state: Any
    settings: Any = None
    history: _History | None = None
    screen: int = 0
    is_mid_episode: bool = False


class Atari(Adapter):
    """Saves a list: the state, the settings, the anchor, the actions before it, the calls since, a
    CRC of the screen, and whether it is in mid-episode. Before version 3 it was the state alone."""

    is_simulator = True

    def __init__(self, owner: Any) -> None:
        # Methods are looked up on the emulator: a checkpoint may have set the owner's attributes.
        self._recorder = owner.ale if type(owner.ale) is Recorder else None
        emulator = self._emulator_of(owner)
        self._first = emulator.cloneState(include_rng=True)
        self._cartridge = _cartridge_of(_bytes_of(self._first))
        self._settings = _settings_of(emulator)
        self.holds_episode = not has_outside_state(vars(owner)) and bool(self._recorder)
        require(emulator, "restoreState", "getFrameNumber")
        if self.read(owner, self.save(owner, False)[0]).state != self._first:
            raise ValueError("the emulator's state does not survive being saved")

    def _emulator_of(self, owner: Any) -> Any:
        return self._recorder.emulator if self._recorder else owner.ale

    def save(self, owner: Any, is_mid_episode: bool) -> tuple[Any, bool]:
        emulator = self._emulator_of(owner)
        state = _bytes_of(emulator.cloneState(include_rng=True))
        if not self._recorder:
            return state, True
        (anchor, before, calls), is_known = self._recorder.history()
        settings, screen = _settings_of(emulator), zlib.crc32(emulator.getScreen())
        history = _bytes_of(anchor), _pack(before), _pack(calls)
        is_whole = (settings, _cartridge_of(state)) == (self._settings, self._cartridge)
        saved = [state, settings, *history, screen, is_mid_episode]
        return saved, is_whole and (is_known or not is_mid_episode)

    def _state_from(self, data: Any) -> Any:
        kind: Any = type(self._first)
        # A record of format 1 has an ALEState.
        if type(data) is kind:
            return data
        data, state = data[0] if type(data) is tuple else data, kind.__new__(kind)
        state.__setstate__((data,) if type(self._first.__getstate__()) is tuple else data)
        return state

    def read(self, owner: Any, state: Any) -> Any:
        if type(state) is not list:
            return _Saved(self._first if state is None else self._state_from(state))
        now, settings, anchor, before, calls, screen, is_mid_episode = state
        if _cartridge_of(anchor) != _cartridge_of(now):
            raise ValueError("the emulator's states are of two games")
        history = _History(self._state_from(anchor), _unpack(before), _unpack(calls))
        return _Saved(self._state_from(now), settings, history, screen, is_mid_episode is True)

    def _catch_up(self, emulator: Any, saved: Any, reach: int) -> bool:
        """Tries each action that may have been the sticky one at the anchor, the likeliest first,
        until the calls lead to the saved state and screen."""
        anchor, before, calls = saved.history
        for action in dict.fromkeys([*reversed(before), _NOOP]):
            emulator.restoreState(anchor)
            _repeat(emulator, [action] * reach)
            emulator.restoreState(anchor)
            _repeat(emulator, calls)
            is_there = emulator.cloneState(include_rng=True) == saved.state
            if is_there and zlib.crc32(emulator.getScreen()) == saved.screen:
                return True
        return False

    def restore(self, owner: Any, state: Any) -> bool:
        emulator, recorder = self._emulator_of(owner), self._recorder
        if _cartridge_of(_bytes_of(state.state)) != _cartridge_of(_bytes_of(emulator.cloneState())):
            return False
        is_alike = state.settings in (None, _settings_of(emulator))
        # With no calls, the game has only been loaded, and a reset comes next.
        has_calls = bool(state.history and state.history.calls)
        if recorder and has_calls and self._catch_up(emulator, state, recorder.reach):
            recorder.start_history(state.history)
            return is_alike
        emulator.restoreState(state.state)
        if recorder:
            recorder.start_history(is_known=not has_calls)
        return is_alike and not (has_calls and state.is_mid_episode)


def has_outside_state(attributes: dict[str, Any]) -> bool:
    """Takes an Atari env's. The emulator's state has nothing of its files, window or sound."""
    ale = attributes["ale"]
    files = ale.getString("record_screen_dir") or ale.getString("record_sound_filename")
    return bool(files or ale.getBool("display_screen") or attributes.get("sound_obs"))
