"""Runs tests of a local pool again, with its envs spread over two servers."""

import functools
import inspect

import pytest

import vecenv
from support.servers import as_served
from vecenv._learner import server_program

CLIENTS_OPTIONS = inspect.signature(vecenv.RemoteVectorEnv).parameters


def make_remote(serve, connect, factory, num_envs=4, context=None, num_workers=None, **options):
    factories = factory if isinstance(factory, list) else [factory] * num_envs
    for_server = {name: options.pop(name) for name in set(options) - set(CLIENTS_OPTIONS)}
    flags = ["--allow-call=*", "--allow-set=*", *server_program.flags_for(for_server)]
    env = as_served(factories)
    servers = [serve(env, *flags) for _ in range(2)]
    return connect(servers, len(factories), num_workers=num_workers, **options)


def case(test, **arguments):
    """The test's other arguments are fixtures."""
    words = [value for value in arguments.values() if isinstance(value, str)]
    return pytest.param(test, arguments, id="-".join([test.__name__, *words]))


def over_the_network(*cases, **options):
    """A test that runs each case with a `make` whose pools are remote, and have the options."""

    @pytest.mark.mostly_long
    @pytest.mark.parametrize(("test", "arguments"), cases)
    def run(request, serve, connect, test, arguments):
        given = {"make": functools.partial(make_remote, serve, connect, **options), **arguments}
        names = inspect.signature(test).parameters
        test(*(given[name] if name in given else request.getfixturevalue(name) for name in names))

    return run
