"""Python imports this as it starts, in each process of `memcallbacks run`. Other Pythons may meet it too."""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]

    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the one that this file hides
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)
        if os.environ.get("MEMCALLBACKS_JOB_PYTHON") == sys.prefix:
            _join_job(os.path.dirname(os.path.dirname(os.path.dirname(here))))


def _join_job(home: str) -> None:
    sys.path.insert(0, home)  # the command may have run from a checkout
    try:
        try:
            __import__("memcallbacks")
        finally:
            del sys.path[0]
        from memcallbacks.launch.process import join_job

        join_job()
    except Exception:
        if "MEMCALLBACKS_SIMULATED_CARD" in os.environ:  # Python would go on, and the script save garbage
            __import__("traceback").print_exc()
            os._exit(2)
        raise


_start()
