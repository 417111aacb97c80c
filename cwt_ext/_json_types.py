"""Whether values that were read from JSON are of the types that their dataclasses declare."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

#: What code raises on JSON of another shape than it wrote.
DAMAGE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RuntimeError)

_hints: Any = cache(get_type_hints)


def require_types(instance: Any) -> None:
    """Raise a `ValueError` that names the first field of another type."""
    for name, kind in _hints(type(instance)).items():
        if not conforms(getattr(instance, name), kind):
            raise ValueError(f"{type(instance).__name__}.{name} has another type")


def conforms(value: Any, kind: Any) -> bool:
    if kind is float:
        return isinstance(value, int | float) and math.isfinite(value)
    if kind is int:
        return isinstance(value, int) and abs(value) < 2**63
    if kind is bool:
        return value in (False, True)
    if type(kind) is type:
        if is_dataclass(kind) and isinstance(value, kind):
            require_types(value)
        return isinstance(value, kind)
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):
        return any(conforms(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin in (dict, Mapping):
        return isinstance(value, dict) and all(conforms(v, parts[1]) for v in value.values())
    if not isinstance(value, list | tuple):
        return False
    if origin in (list, Sequence) or parts[-1] is ...:
        return all(conforms(item, parts[0]) for item in value)
    return len(value) == len(parts) and all(map(conforms, value, parts))
