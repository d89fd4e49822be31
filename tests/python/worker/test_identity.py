"""What an env can learn from `multiprocessing` about its process is what Gymnasium gives it."""

import json

from support import run_script

SCRIPT = """
import json, multiprocessing, os, sys, gymnasium, vecenv
from support import Counter

def facts():
    own, parent = multiprocessing.current_process(), multiprocessing.parent_process()
    return {{
        "name": own.name,
        "identity": own._identity,
        "daemon": own.daemon,
        "is itself": (own.pid == os.getpid(), own.is_alive(), own.exitcode),
        "has the key": own.authkey == b"key",
        "parent": (parent.name, parent.pid == int(os.environ["LEARNER"]), parent.is_alive()),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "children": multiprocessing.active_children(),
        "next child": multiprocessing.Process().name,
    }}

class Subclass({kind}.AsyncVectorEnv):
    pass

def leave(code):
    sys.exit(code)

def have_a_child():
    child = multiprocessing.Process(target=leave, args=(7,))
    child.start()
    child.join()
    return child.exitcode

if __name__ == "__main__":
    os.environ["LEARNER"] = str(os.getpid())
    multiprocessing.current_process().authkey = b"key"
    first = {kind}.AsyncVectorEnv([Counter] * 2, context="{context}")
    second = Subclass([Counter], context="{context}", daemon=False)
    found = first.call("run", facts), second.call("run", facts), second.call("run", have_a_child)
    print(json.dumps([*found, multiprocessing.Process().name]))
    first.close(), second.close()
"""


def test_beside_gymnasium(context):
    theirs, ours = (
        json.loads(run_script(SCRIPT.format(kind=kind, context=context)))
        for kind in ("gymnasium.vector", "vecenv")
    )
    assert ours == theirs
    assert [own["identity"] for own in ours[0] + ours[1]] == [[1], [2], [3]] and ours[2] == [7]
