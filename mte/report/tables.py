"""A table of text, which is shown as Markdown or within the page."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # the first columns, which name a row; the rest hold figures
    note: str = ""
    shades: list[list[float]] | None = None  # 0–1 for each figure, where the page colours them

    def markdown(self) -> str:
        """Aligned, so that it also reads well in a terminal."""
        lines = [[_plain(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
        rule = ["-" * (w - 1) + ("-" if i < self.labels else ":") for i, w in enumerate(widths)]
        body = (
            " | ".join(
                cell.ljust(width) if index < self.labels else cell.rjust(width)
                for index, (cell, width) in enumerate(zip(row, widths, strict=True))
            )
            for row in (lines[0], rule, *lines[1:])
        )
        parts = [f"## {self.title}", self.note, "\n".join(f"| {line} |" for line in body)]
        return "\n\n".join(filter(None, parts)) + "\n"


def as_markdown(tables: list[Table]) -> str:
    return "\n".join(table.markdown() for table in tables)


def _plain(text: str) -> str:
    """Text that neither Markdown nor a terminal acts on."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return "".join(f"\\{c}" if c in "|<*`" else c for c in shown).replace("](", "]\\(")
