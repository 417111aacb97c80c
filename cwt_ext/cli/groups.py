"""Options that several commands share, which a command receives as one dict."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def option(kind: Any, panel: str, help: str, *names: str, metavar: str | None = None) -> Any:
    """An option of a group. It is None unless given, so that its default stays in the library."""
    declared = typer.Option(
        *names, help=help, metavar=metavar, show_default=False, rich_help_panel=panel
    )
    return Annotated[kind | None, declared]


def option_group(parameter: str, options: dict[str, Any]) -> Callable[[Command], Command]:
    """A decorator that swaps `parameter` for `options`; it then holds those that were given."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name, None) for name in options}
            given = {name: value for name, value in values.items() if value not in (None, [])}
            command(**arguments, **{parameter: given})

        keyword = inspect.Parameter.KEYWORD_ONLY
        own = inspect.signature(command, eval_str=True).parameters.values()
        parameters = [each.replace(kind=keyword) for each in own if each.name != parameter]
        parameters += [
            inspect.Parameter(name, keyword, default=None, annotation=annotation)
            for name, annotation in options.items()
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {each.name: each.annotation for each in parameters}
        return run

    return decorate
