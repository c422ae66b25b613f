"""Reference cases and assertions that several test files share."""

import json
from pathlib import Path

import numpy as np

X = np.array(
    [[1.2, 0.3, -0.5, 0.8], [0.4, 1.1, 0.2, 0.9], [-0.7, 0.6, 1.3, 0.1], [0.5, -0.9, 0.4, 1.0]]
)


def cases(file, *prefixes):
    text = (Path(__file__).parent / "reference" / f"{file}.json").read_text()
    found = [case for case in json.loads(text)["cases"] if case["name"].startswith(prefixes or "")]
    assert found
    return found


def name(case):
    return case["name"]


def assert_matches(found, case):
    """Every value of a reference case, within the case's tolerance."""
    assert found.keys() == case["value"].keys()
    for key, expected in case["value"].items():
        np.testing.assert_allclose(found[key], expected, **case["tolerance"], err_msg=key)


def assert_within_errors(estimate, expected, slack=0.0):
    """Within four finite standard errors, plus `slack` for a known truncation."""
    assert np.all(np.isfinite(estimate.error))
    excess = np.abs(estimate.value - expected) - 4 * estimate.error - slack
    assert np.all(excess <= 1e-12 * np.abs(expected)), f"measured {estimate}, expected {expected}"
