"""A checkpoint holds what has changed in an env since its factory returned.

One is taken just before a reset, within 1% of the time; 0.2% beside a standby, and 5% after
episodes that wrote something. So that a replay does not repeat a leak, one is also taken once the
worker has grown by 1 MiB, or by 4 MB for each millisecond that its envs take to save.

It holds the global generators of NumPy and `random`, torch's on the CPU if the worker has one env,
MuJoCo's and Atari's state, what hooks offer, and each changed attribute of the env, its wrappers
and their objects that is plain data. The last value of each `set_attr` is applied again, but calls
from before the checkpoint are not.

**Plain data** is numbers, strings, dates, NumPy and JAX arrays, enums, generators, importable
functions, the standard containers, and objects that are only attributes or slots holding those.
Closures, arrays over shared or foreign memory, and objects with `close` or `__del__` are not.

A value past the [limits](limits.md) is left out, so a leak is not carried over. Of a class's
attributes none is saved, so make a space in `__init__` if the env samples from it.

**MuJoCo.** Of each `MjData`, it holds the arrays of real numbers and flags as the last step left
them, and the contacts' forces. Of each `MjModel`, it holds what has changed, such as masses or
gravity; a changed index, such as `geom_matid`, is left out. A renderer that is already open is not
sent restored textures or terrain.

**Atari.** It holds the emulator's state and generator. That state lacks the screen and the sticky
action, so `env.ale` becomes a stand-in that notes the last calls, and a restore repeats them: at
most about 100 frames, or more if actions stick more often than by default.

With a release of either that lacks something needed, the simulator counts as left out. So does an
`MjData` of MuJoCo 2.3, which does not name its model, unless the env holds one model of its sizes,
or one in the same object as the data.

**Hooks** go on a layer, which is the env or one of its wrappers, or on an object in one:

- `vecenv_save(self)` runs just before a reset, the first included, and returns anything that can be
  pickled.
- `vecenv_restore(self, state)` takes that in the replacement, after the plain attributes are back.
- `vecenv_exclude`, a class attribute, names attributes to leave out, such as a connection's id.
- `vecenv_complete = True`, in a layer's own class or on the instance, declares that its attributes
  and its hook hold all of its state. A subclass must say so again.
- `vecenv_mid_episode = True`, a class attribute, declares that they also hold an episode that is
  under way, and lets `vecenv_save` run between any two steps. `False` says that they do not.

**A checkpoint is complete** if nothing was left out, and each layer is known or declares itself.
*Known* are Gymnasium's classic control, toy text and MuJoCo envs, Atari, and Gymnasium's wrappers
that hold no function of yours and write no file. Their subclasses and patched instances are not.

**A pool's saved state** has a checkpoint from between two steps, if that is enough for the episode
to go on. It is if no change was left out, and each layer is one of these:

- known, though not with MuJoCo's callbacks, plug-ins, flexes or sleep, or with Atari's sound;
- a wrapper, or an env around MuJoCo or Atari, that holds only plain data and has no hook or
  exclusion;
- one that sets `vecenv_mid_episode`, and holds only plain data or has a hook.

**A restore** also undoes the env's own changes that the checkpoint does not mention. For that, the
factory's arrays and containers have spare copies, if they are small or repeat one value. A value
that cannot be put back is named as lost. So is one that the two envs' factories set differently,
unless the checkpoint or a hook replaces it. Name an attribute that may differ, such as a port, in
`vecenv_exclude`.

**After an incomplete checkpoint**, the factories and each generator that was not restored get fresh
random numbers, so no old episode is repeated, but for what the replay itself draws. An env that had
built something later that is not plain data, such as a simulator, is reset once before its replay,
and stepped if need be. A restore can still bring back an id without what it stands for. So an
exception in the first episode counts as a crash, and the env is built again with only its wrappers'
state.

In a packed worker, a checkpoint lacks what siblings did to a shared object. It also lacks torch's
generator, so once that has moved, only a known env's is complete. With `RecordVideo` there is one
at every reset, and a clip from an earlier episode is lost. So that unseeded envs can be replayed,
NumPy's unseeded generators take their entropy from a secret that the pool drew from the system.
"""
