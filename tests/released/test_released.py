"""A failure here means that a program written against a release no longer works."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.released import record

RELEASE = json.loads(Path(__file__).with_name("0.1.0.json").read_text())


def _still_accepts(before, now):
    """Positional parameters keep their places, and new parameters have defaults."""
    positional = [p[0] for p in before if p[1] == "POSITIONAL_OR_KEYWORD"]
    old, new = ({name: default for name, _, default in side} for side in (before, now))
    return (
        [p[0] for p in now if p[1] == "POSITIONAL_OR_KEYWORD"][: len(positional)] == positional
        and all(name in new and old[name] in ("required", new[name]) for name in old)
        and all(new[name] != "required" for name in new.keys() - old.keys())
    )


def test_public_names_keep_their_parameters_and_defaults():
    now = record.surface()
    assert RELEASE["surface"].keys() - now.keys() == set()
    called = {name: before for name, before in RELEASE["surface"].items() if before is not None}
    assert [name for name in called if not _still_accepts(called[name], now[name])] == []


@pytest.mark.parametrize("command", RELEASE["flags"])
def test_commands_keep_their_flags_and_defaults(command):
    assert set(RELEASE["flags"][command]) <= set(record.flags(command))


def test_a_released_run_of_a_named_config_gets_its_settings_back():
    for name, before in RELEASE["configs"].items():
        now = record.settings(name)
        assert {field: now[field] for field in before} == before, name


@pytest.mark.parametrize("method", RELEASE["runs"])
def test_the_same_seed_gives_the_same_run(method):
    now = record.short_run(method)
    tolerance = 1e-6 if method in ("convgp", "tick") else 2e-3  # Those two are all in float64.
    for name, before in RELEASE["runs"][method].items():
        np.testing.assert_allclose(now[name], before, rtol=tolerance, atol=tolerance, err_msg=name)
