import json
import textwrap

from memcallbacks import simulation
from tests.support import run_python

# Torch aborts if Python shuts down just after backward, while autograd's device thread waits for the GIL.
LEAVE = "\nimport os, sys; sys.stdout.flush(); os._exit(0)"


def printed(code, *arguments, **options):
    """The JSON that a script printed last."""
    output = run_python(textwrap.dedent(code) + LEAVE, *arguments, **options).stdout
    return json.loads(output.splitlines()[-1])


def simulated(code, *arguments, card="a100-80gb", count=1, **variables):
    """The same for a script on simulated cards."""
    everything = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
    return printed(code, *arguments, env=simulation.environment(card, count) | everything | variables)
