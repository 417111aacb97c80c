"""`cwt sweep`."""

from typing import Any

from cwt_ext.cli.compare import Bare, Seeds
from cwt_ext.cli.groups import option, option_group
from cwt_ext.cli.options import File, Out, Overwrite, Target, with_roles, with_settings
from cwt_ext.cli.reading import with_reading_options


def _values(kind: Any, metavar: str, help: str) -> Any:
    panel = "Values to try (name any, and only those settings vary)"
    return option(kind, panel, help, metavar=metavar)


_TRIED = {
    "windows": _values(str, "N,...", "By default a quarter of --window up to twice it."),
    "batch_sizes": _values(str, "N,...", "By default 16,32,64,128,256."),
    "period_set": _values(list[str], "N,...", "Repeatable. By default 1; 1,2,1; 1,2,4; 1,2,4,8."),
    "dormancies": _values(str, "MODE,...", "By default reset,hold."),
}
_SETTING_OF = {"windows": "window", "batch_sizes": "batch_size", "dormancies": "dormant"}


@with_reading_options
@with_settings
@with_roles
@option_group("tried", _TRIED)
def sweep(
    file: File,
    target: Target,
    out: Out,
    tried: dict[str, Any],
    roles: dict[str, Any],
    settings: dict[str, Any],
    reading: dict[str, Any],
    seeds: Seeds = 3,
    bare: Bare = False,
    overwrite: Overwrite = False,
) -> None:
    """Error and time against window, batch size, periods and seed. Run it again to resume."""
    from cwt_ext.cli.study import finish
    from cwt_ext.forecast.studies import Sweep
    from cwt_ext.forecast.training.ranks import joined
    from cwt_ext.tables import as_table

    vary = {name: _split(tried[option]) for option, name in _SETTING_OF.items() if option in tried}
    if "period_set" in tried:
        vary["periods"] = tried["period_set"]
    table = as_table(file, unused=roles.get("drop"), **reading)
    with joined(settings.get("device", "auto")) as ranks:
        study = Sweep(table, target, vary=vary, seeds=seeds, bare=bare, **roles, **settings)
        finish(study, out, file.name, overwrite, ranks)


def _split(text: str) -> list[int | str]:
    parts = filter(None, map(str.strip, text.split(",")))
    return [int(part) if part.isdecimal() else part for part in parts]
