"""One HTML file with no script and nothing to fetch. All text is escaped."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import jinja2
import pandas as pd

from cwt_ext.forecast.report.charts import Chart

Tone = Literal["plain", "quiet", "lead", "good", "neutral", "bad"]

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


class Page:
    """Add blocks from top to bottom, then `write`."""

    def __init__(self, title: str, subtitle: str = "") -> None:
        self.title, self.subtitle = title, subtitle
        self._blocks: list[dict[str, Any]] = []

    def heading(self, text: str) -> None:
        self._add("heading", text=text)

    def subheading(self, text: str) -> None:
        self._add("subheading", text=text)

    def text(self, text: str, tone: Tone = "plain") -> None:
        """A paragraph; a good, neutral or bad one stands out in a box."""
        self._add("text", text=text, tone=tone)

    def bullets(self, items: Iterable[str]) -> None:
        self._add("bullets", lines=list(items))

    def facts(self, facts: Mapping[str, object]) -> None:
        self._add("facts", facts=facts)

    def table(
        self,
        cells: pd.DataFrame,
        *,
        labels: int = 1,
        highlight: int | None = None,
        bars: Sequence[float] = (),
    ) -> None:
        """Cells already formatted. The first `labels` columns are text; `highlight` is a row.

        `bars` are shares from 0 to 1, drawn behind the second column.
        """
        content = {"header": list(cells), "rows": cells.to_numpy().tolist(), "labels": labels}
        self._add("table", **content, highlight=highlight, bars=bars)

    def charts(self, *charts: Chart) -> None:
        """Narrow charts share a row where there is room."""
        self._add("charts", charts=charts)

    @contextmanager
    def folded(self, summary: str, *, is_open: bool = False) -> Iterator[None]:
        """What is added inside stays hidden until the reader opens it."""
        self._add("fold", text=summary, is_open=is_open)
        yield
        self._add("unfold")

    def write(self, path: str | os.PathLike[str]) -> None:
        html = _TEMPLATES.get_template("page.html").render(page=self, blocks=self._blocks)
        Path(path).write_text(html, encoding="utf-8", errors="replace")

    def _add(self, kind: str, **content: Any) -> None:
        self._blocks.append({"kind": kind, **content})
