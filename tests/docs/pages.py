"""The manual's pages, taken apart."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

_FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Block:
    code: str
    printed: str | None  # The `text` block right after it.


def blocks(text, *languages):
    found = []
    for fence in _FENCE.finditer(text):
        if fence[1] in languages:
            after = _FENCE.match(text, fence.end() + 1)
            found.append(Block(fence[2], after[2] if after and after[1] == "text" else None))
    return found


def scripts(text):
    return [block.code for block in blocks(text, "sh", "console")]


def kinds(text):
    return {fence[1] for fence in _FENCE.finditer(text)}


def commands(text):
    """The words of each command in the shell blocks, less its variables and redirections."""
    found = []
    for script in scripts(text):
        script = re.sub(r" <<'?(\w+)'?\n.*?\n\1$", "", script, flags=re.DOTALL | re.MULTILINE)
        script = re.sub(r"(^|\s)#.*| \d?>>? ?\S+| < \S+", "", script.replace("\\\n", " "))
        lexer = shlex.shlex(script, posix=True, punctuation_chars="|&;\n")
        lexer.whitespace, lexer.whitespace_split, lexer.commenters = " ", True, ""
        words = []
        for word in lexer:
            if word and not word.strip("|&;\n"):
                found.append(words)
                words = []
            elif words or not re.match(r"\w+=", word):
                words.append(word)
    return [words for words in found if words]


def links(text):
    prose = re.sub(r"`[^`\n]*`", "", _FENCE.sub("", text))
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", prose) if "://" not in link]


def anchors(text):
    """As GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", _FENCE.sub("", text), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
