"""What the generated pages share."""

from collections.abc import Iterable


def heading(title: str, source: str) -> str:
    return f"# {title}\n\n*Generated from `{source}` by `make generated`. Do not edit it.*"


def table(headings: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    headings = list(headings)

    def line(cells: Iterable[str]) -> str:
        return "| " + " | ".join(map(escaped, cells)) + " |"

    return "\n".join([line(headings), "|" + "---|" * len(headings), *map(line, rows)])


def escaped(text: str) -> str:
    """Text that is safe in a Markdown table. Outside code spans, <pool> would be taken for an HTML tag."""
    parts = text.replace("|", r"\|").split("`")
    return "`".join(part if index % 2 else part.replace("<", "&lt;") for index, part in enumerate(parts))
