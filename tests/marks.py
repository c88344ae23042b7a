"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values, id=None):
    """Return a case that `make test` leaves out, and .ci/run runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.slow)
