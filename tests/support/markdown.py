"""Finds the Python examples in a Markdown page."""

import re
import textwrap

_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def python_blocks(page):
    """Each block's source, after enough blank lines that its line numbers are the page's."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in _BLOCK.finditer(text)
    ]
