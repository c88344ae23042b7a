import re
import sys
from pathlib import Path

import numpy as np
import pytest

from bda_jax import heads
from bda_jax.heads.fit import Labelling
from benchmarks import commands, labelling, results, tables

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


@pytest.mark.parametrize("page", results.PAGES)
def test_a_pages_command_writes_the_tables_that_it_includes_and_no_others(page):
    file = DOCS / ("" if page == "performance" else "results") / f"{page}.md"
    included = re.findall(r"^\[Table: .*/(\w+)\.md\)$", file.read_text("utf-8"), re.MULTILINE)
    assert sorted(included) == sorted(results.tables_of(page))


def test_the_manual_has_no_table_that_no_command_writes():
    written = {name for page in results.PAGES for name in results.tables_of(page)}
    assert {file.stem for file in (DOCS / "results" / "tables").iterdir()} == written


def test_the_labelling_pages_shared_kernel_fits_as_the_real_head_does():
    rows, labels = np.arange(12), np.arange(20) % 2
    tokens = np.float32(np.random.RandomState(0).randn(20, 1, 5, 8) + labels[:, None, None, None])
    shared = labelling.SharedKernel(tokens, tokens[rows])
    fit = shared.fit(rows, Labelling.of(rows, labels[rows], None, None), np.arange(20))
    expected = heads.token_gp(tokens[rows], labels[rows], pool=tokens[12:]).log_probs(tokens)
    np.testing.assert_allclose(np.exp(labelling.predicted(fit)), np.exp(expected), atol=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="The peaks are read from /proc.")
def test_a_commands_peak_memory_is_its_own_and_not_its_parents():
    held = np.ones(10**9, np.uint8)
    costs = commands.measured("fetch", "--help")
    assert 0 < costs["peak_anonymous_bytes"] < costs["peak_bytes"] < held.nbytes
