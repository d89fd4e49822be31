"""Makes each env of the zoo as its users do. Only workers import the packages."""

import os
import string

import gymnasium
from gymnasium import spaces
from pusht_eval import ENV_ID as PUSHT_ID
from pusht_eval import rounded_rewards

from videos import Video


def registered(env_id, **options):
    return lambda: gymnasium.make(env_id, **options)


def dm_control():
    from dm_control import suite
    from shimmy import DmControlCompatibilityV0

    return DmControlCompatibilityV0(suite.load("reacher", "easy"))


class AlwaysSeeded(gymnasium.Wrapper):
    """panda-gym takes entropy from the system in every reset that has no seed, so twins differ."""

    def reset(self, *, seed=None, options=None):
        if seed is None:
            seed = int(self.np_random.integers(2**31))
        return self.env.reset(seed=seed, options=options)


def panda():
    return AlwaysSeeded(gymnasium.make("panda_gym:PandaPush-v3"))


class RandomisedModel(gymnasium.Wrapper):
    """Domain randomisation, which puts state in `mjModel`, where a copy of `mjData` misses it."""

    def __init__(self, env):
        super().__init__(env)
        self.model = env.unwrapped.model
        self.masses, self.damping = self.model.body_mass.copy(), self.model.dof_damping.copy()

    def reset(self, *, seed=None, options=None):
        result = self.env.reset(seed=seed, options=options)
        self.model.body_mass[:] = self.masses * self.np_random.uniform(0.5, 2, self.model.nbody)
        self.model.dof_damping[:] = self.damping * self.np_random.uniform(0.5, 2, self.model.nv)
        return result


def fetch():
    return RandomisedModel(gymnasium.make("gymnasium_robotics:FetchPush-v4"))


def meta_world():
    # Its `reset` ignores a seed.
    return gymnasium.make("metaworld:Meta-World/MT1", env_name="reach-v3", seed=1)


def robosuite():
    import robosuite
    from robosuite.wrappers import GymWrapper

    options = {"has_offscreen_renderer": False, "use_camera_obs": False, "reward_shaping": True}
    # Otherwise each reset builds the simulator again, which takes a hundred steps' time.
    options["hard_reset"] = False
    # The wrapper's `reset` seeds only NumPy's global generator, which places nothing.
    env = GymWrapper(robosuite.make("Lift", robots="Panda", seed=1, **options))
    # It is None, and a vector env needs a dict.
    env.metadata = {}
    return env


class TextGame(gymnasium.Env):
    """TextArena's 2048, which needs no word list. It draws its tiles from Python's `random`."""

    MOVES = ("[up]", "[down]", "[left]", "[right]")

    def __init__(self):
        import textarena

        self.game = textarena.make("2048-v0-raw")
        self.observation_space = spaces.Text(1 << 16, min_length=0, charset=string.printable)
        self.action_space = spaces.Discrete(len(self.MOVES))

    def _news(self):
        return "\n".join(message for _, message, _ in self.game.get_observation()[1])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.game.reset(num_players=1, seed=seed)
        return self._news(), {}

    def step(self, action):
        score = self.game.state.game_state["score"]
        is_over, _ = self.game.step(self.MOVES[action])
        reward = float(self.game.state.game_state["score"] - score)
        return self._news(), reward, is_over, False, {}


def rendered_mujoco():
    os.environ["MUJOCO_GL"] = "osmesa"
    env = gymnasium.make("InvertedDoublePendulum-v5", render_mode="rgb_array", width=64, height=64)
    # The first picture aims the camera for good, and the wrapper takes one after an unseeded reset.
    env.reset(seed=0)
    env.render()
    return gymnasium.wrappers.AddRenderObservation(env)


def jax_cartpole():
    return gymnasium.wrappers.JaxToNumpy(gymnasium.make("phys2d/CartPole-v1"))


class Filmed(gymnasium.Wrapper):
    """A video for each episode, in the working folder, which grows with every step."""

    video = None

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.first_seed, self.episode = seed, 0
        self._finish()
        self.episode += 1
        return self.env.reset(seed=seed, options=options)

    def step(self, action):
        result = self.env.step(action)
        self.video = self.video or Video(f"{self.first_seed}-{self.episode}.mp4", buffered=False)
        self.video.add(self.env.render())
        return result

    def _finish(self):
        if self.video:
            self.video.close()
        self.video = None

    def close(self):
        self._finish()
        self.env.close()


def filmed_pusht():
    env = gymnasium.make(PUSHT_ID, visualization_width=96, visualization_height=96)
    return Filmed(rounded_rewards(env))
