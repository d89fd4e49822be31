"""Pools whose replacements come from a chosen source."""

import threading

SOURCES = ("standby", "repeat", "checkpoint")
SMALL_JOURNAL = 1 << 20


def start_thread():
    """A worker with another thread has no standby."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def threaded(factory):
    return lambda: start_thread() or factory()


def outgrow_journal(envs):
    """A small journal then no longer reaches the factories, and the next reset is saved."""
    envs.call("metadata", bytes(SMALL_JOURNAL))


def make_from(source, make, factory, num_envs=4, **options):
    """A pool whose replacements come from that source, once it has been reset."""
    factories = factory if isinstance(factory, list) else [factory] * num_envs
    if source != "standby":
        factories = list(map(threaded, factories))
    if source != "checkpoint":
        return make(factories, **options)
    envs = make(factories, replay_bytes=SMALL_JOURNAL, **options)
    outgrow_journal(envs)
    return envs


def coming_from(source, factory):
    """The factory and the options with which a replacement comes from that source, once some 60
    commands have gone by."""
    if source == "standby":
        return factory, {}
    options = {"replay_bytes": 3000} if source == "checkpoint" else {}
    return threaded(factory), options
