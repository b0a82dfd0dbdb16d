"""Finds the manual's pages, and the headings and commands on them."""

import re
import shlex

from support.paths import ROOT

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]


def blocks_in(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors_of(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    titles = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def commands_in(page):
    """Yields rocmtune's commands in the page's order, without their prompts and variables."""
    for block in blocks_in(page, "(?:sh|console)"):
        has_output = block.startswith("$ ")
        typed = block.splitlines()[0] if has_output else block.replace("\\\n", " ")
        for line in re.split(r"\n| && ", typed):
            if found := re.match(r"(?:\$ )?(?:[A-Z_]+=\S+ )*(rocmtune.*)", line):
                yield re.sub(r" +(#|>) .*", "", found[1])


def words_of(command):
    """Splits a command, and takes each of its [optional] parts as given."""
    return shlex.split(re.sub(r" \[(--[^]]*)\]", r" \1", command))
