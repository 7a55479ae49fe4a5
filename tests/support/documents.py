import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def python_blocks(document):
    return code_blocks(document, "python")


def code_blocks(document, language):
    """Each block in that language, with the number of lines that come before it."""
    block = re.compile(rf"^( *)```{language}\n(.*?)^\1```", re.MULTILINE | re.DOTALL)
    text = document.read_text()
    return [
        (text.count("\n", 0, found.start(2)), textwrap.dedent(found[2]))
        for found in block.finditer(text)
    ]
