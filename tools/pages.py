"""The generated parts of the manual."""

import re
from pathlib import Path

_GENERATED = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end generated -->)", re.S)


def with_generated(page: Path, text: str) -> str:
    """The page, with this text between its two marks."""
    return _GENERATED.sub(lambda _: text, page.read_text(encoding="utf-8"))
