import re
from pathlib import Path

import pytest

from benchmarks import results, tables

DOCS = Path(__file__).parents[1] / "docs"


def squares(measured, fails_at=None):
    def measure(data, name, seed):
        if seed == fails_at:
            raise KeyboardInterrupt
        measured.append(seed)
        return {"square": seed**2}

    jobs = tables.jobs_of(name=["a"], seed=range(3))
    return tables.Table(jobs, measure, tables.means_by("name", "Data", square="Square"))


def test_a_stopped_table_resumes_without_repeating_a_run(tmp_path):
    measured, record = [], tmp_path / "squares.jsonl"
    with pytest.raises(KeyboardInterrupt):
        tables.finished_runs(squares(measured, fails_at=2), tmp_path, record)
    runs = tables.finished_runs(squares(measured), tmp_path, record)
    assert measured == [0, 1, 2]
    assert [run["square"] for run in runs] == [0, 1, 4]


def test_runs_of_another_version_or_processor_are_not_mixed_in(tmp_path, monkeypatch):
    measured, record = [], tmp_path / "squares.jsonl"
    tables.finished_runs(squares(measured), tmp_path, record)
    monkeypatch.setattr(tables, "stamp", lambda: "another")
    tables.finished_runs(squares(measured), tmp_path, record)
    assert measured == 2 * [0, 1, 2]


def test_the_command_writes_a_table_with_its_stamp_and_seeds(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "tables_of", lambda page: {"squares": squares([])})
    results.main(["gps", *(f"--{name}={tmp_path}" for name in ("data", "records", "output"))])
    text = (tmp_path / "squares.md").read_text("utf-8")
    assert "| a    | 1.7 ± 1.2 |" in text
    assert re.search(r"\*bda_jax \d+\.\d+\.\d+, JAX .+, seeds 0 to 2\.\*\n$", text)


@pytest.mark.parametrize("page", ["gps", "labelling", "pretrained", "uncertainty"])
def test_a_pages_command_writes_every_table_that_it_includes(page):
    text = (DOCS / "results" / f"{page}.md").read_text("utf-8")
    included = re.findall(r"^\[Table: .*/(\w+)\.md\)$", text, re.MULTILINE)
    assert included
    assert set(included) <= set(results.tables_of(page))
