"""Python imports this as it starts, since parorch puts this folder first on PYTHONPATH.

It installs parorch's hook, and then runs the sitecustomize that it hides, if there is one.
"""

import os
import sys


def _start() -> None:
    from importlib.machinery import PathFinder
    from importlib.util import module_from_spec

    # A system's old Python may run a helper of the job, but no PyTorch that can be measured.
    if sys.hexversion >= 0x030800F0 and "PARORCH_HOOK" in os.environ:
        import parorch_hook

        parorch_hook.install()

    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    spec = PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        hidden = sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(hidden)


_start()
