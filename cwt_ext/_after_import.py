"""Import one module as soon as another has been imported, without importing that one."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


def import_after(trigger: str, follower: str) -> None:
    if trigger in sys.modules:
        import_module(follower)
    else:
        # Just ahead of the usual finder, so that any special one still comes first.
        sys.meta_path.insert(sys.meta_path.index(PathFinder), _Follow(trigger, follower))


class _Follow:
    """Finds `trigger` in the usual way, and adds one step to its loader."""

    def __init__(self, trigger: str, follower: str) -> None:
        self.trigger, self.follower = trigger, follower

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.trigger else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_follow(module: ModuleType) -> None:
                execute(module)
                self._follow()

            spec.loader.exec_module = execute_and_follow  # type: ignore[method-assign]
        return spec

    def _follow(self) -> None:
        try:
            import_module(self.follower)
        except Exception as error:
            # The user imported something else. Whatever needs the follower will raise this again.
            import logging

            logging.getLogger(__package__).warning("%s did not load: %r", self.follower, error)
