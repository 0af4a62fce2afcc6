"""Runs a function when the program imports a module, before the program sees that module."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any


class _Finder:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self._name = name
        self._then = then

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        # It stays on the list: libraries look a module up without importing it.
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (getattr(each, "find_spec", PathFinder.find_spec) for each in later)
        spec = next(filter(None, (find(name, path, target) for find in specs)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then(module: Any) -> None:
            execute(module)
            if module.__name__ == name:
                self._then(module)

        spec.loader.exec_module = execute_then  # type: ignore[method-assign]
        return spec


def after_import(name: str, then: Callable[[Any], None]) -> None:
    if name in sys.modules:
        then(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, then))
