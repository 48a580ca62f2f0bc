"""Writes results into the docs: tables between `<!-- bench:NAME -->` and `<!-- /bench -->`, and plots beside them."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, plots, tables
from .results import Results


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.render", description=__doc__)
    parser.add_argument("results", type=Path, help="a file from bench/results")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="default: %(default)s")
    arguments = parser.parse_args(argv)
    page, results = arguments.page, Results.load(arguments.results)
    if results.rehearsal:
        parser.error(f"{arguments.results} is from a rehearsal, which measures nothing")
    if not page.is_file():
        parser.error(f"--page is {page}, expected a Markdown file with marked sections")

    texts, old = tables.sections(results), page.read_text(encoding="utf-8")
    page.write_text(tables.rewrite(old, texts), encoding="utf-8")
    marked = {found[2] for found in tables.SECTION.finditer(old)}
    print(f"Rewrote in {page}:", *(name for name in texts if name in marked))
    if unmarked := [name for name in texts if name not in marked]:
        print("The page has no marks for:", *unmarked)
    print("Drew:", *plots.draw(results, page.parent / "images", "cpu" if results.device == "cpu" else "gpu"))


if __name__ == "__main__":
    main()
