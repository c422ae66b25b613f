"""String amplitudes and conformal blocks, against their closed forms."""

import pytest
from scipy import special

from nnft import worldsheet as ws
from tests.support import assert_within_errors, cases

CASES = {case["name"]: case for case in cases("worldsheet")}


@pytest.mark.parametrize(
    ("name", "measure"),
    [
        ("veneziano", lambda: ws.veneziano(-3, -2.5, samples=768)),
        ("virasoro_shapiro", lambda: ws.virasoro_shapiro(-16 / 3, -16 / 3, samples=768)),
        ("four_gluon", lambda: ws.four_gluons(-1, -0.5, samples=512)),
        ("kz_block", lambda: ws.WZW("su2", 2).kz_block(0.3, samples=512)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_amplitudes(name, measure):
    found, wanted = measure(), CASES[name]["value"]
    assert_within_errors(found, wanted)
    assert 0 < found.error < 0.03 * wanted
    assert found.exact == pytest.approx(wanted, rel=1e-6)
    assert found.regulated == pytest.approx(wanted, rel=2e-3)


def test_amplitudes_at_singular_endpoints_and_other_levels():
    found = ws.veneziano(-1.6, -2.2, last_point=3, samples=512)
    assert_within_errors(found, special.beta(0.6, 1.2))
    assert found.regulated == pytest.approx(found.exact, rel=3e-3)
    block = ws.WZW("su2", 1).kz_block(0.6, samples=512)
    assert_within_errors(block, block.exact)
