"""Measure the tables of one page of the manual, and write each to docs/results/tables.

    python -m benchmarks.results PAGE --data=FOLDER [--tables NAME ...]

Each finished run is recorded, and the same version on the same processor does not run it again.
Delete a table's record to measure it afresh. benchmarks/README.md says what the folder holds.
"""

import argparse
import importlib
from pathlib import Path

from benchmarks import tables
from benchmarks.turns import ROOT
from launch.runtime import console, devices

PAGES = {
    "augmentation": ["generators", "cifar100", "scaling"],
    "gps": ["gps"],
    "labelling": ["labelling", "stopping"],
    "performance": ["performance", "large_sets"],
    "pretrained": ["few_labels", "onnx_backbones", "regression", "defects"],
    "uncertainty": ["uncertainty"],
}
"""The modules whose `TABLES` a page includes."""


def tables_of(page: str) -> dict[str, tables.Table]:
    """Return a page's tables, by the names of their files."""
    modules = (importlib.import_module(f"benchmarks.{name}") for name in PAGES[page])
    return {name: table for module in modules for name, table in module.TABLES.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.results", description=__doc__)
    parser.add_argument("page", choices=PAGES)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--tables", nargs="+", help="only these, by the names of their files")
    parser.add_argument("--records", type=Path, default=ROOT / "runs" / "results")
    parser.add_argument("--output", type=Path, default=ROOT / "docs" / "results" / "tables")
    options = parser.parse_args(arguments)
    known = tables_of(options.page)
    if unknown := sorted({*(options.tables or ())} - {*known}):
        parser.error(f"{options.page} has no table {unknown[0]}. It has {', '.join(known)}.")
    options.output.mkdir(parents=True, exist_ok=True)
    for name in options.tables or known:
        record = options.records / f"{name}.jsonl"
        runs = tables.finished_runs(known[name], options.data.resolve(), record)
        text = tables.text_of(known[name], runs)
        (options.output / f"{name}.md").write_text(text, "utf-8")
        print(f"{name}\n\n{text}", flush=True)


if __name__ == "__main__":
    devices.set_up()
    devices.allocate_on_demand()  # Some runs are processes of their own.
    console.mute()
    main()
