"""Every reference value of the worldsheet theories, and the headline precisions.

Usage: python examples/worldsheet.py [quadrature] [conditional] [narrow] [amplitudes] [field]
The exit status is 1 if a value is outside its case's tolerance, if a Monte Carlo value is more
than four errors from its regulated target, or if an error is unreliable or above its goal.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nnft import worldsheet as ws

REFERENCE = Path(__file__).parent.parent / "tests" / "reference" / "worldsheet.json"
CASES = {case["name"]: case for case in json.loads(REFERENCE.read_text())["cases"]}


class Line(NamedTuple):
    name: str
    found: ws.Measurement
    goal: float = math.inf
    """The largest error allowed."""
    target: float | None = None
    """In place of the measurement's own, which is for infinite width or follows the operators."""


def quadrature() -> Iterator[Line]:
    ring = {"estimator": "quadrature"}
    single = {"directions": 1, **ring}
    yield Line("boson_c_ring", ws.FreeBoson().central_charge(**single))
    yield Line("majorana_c_ring", ws.Majorana().central_charge(**single))
    yield Line("bc_c_ring", ws.BC().central_charge(**single))
    yield Line("betagamma_c_ring", ws.BetaGamma(weight=1.5).central_charge(**single))
    string = ws.String("super", dim=1)
    stress, current = string.matter.stress_tensor, string.matter.supercurrent
    yield Line("super_c_from_GG", string.matter.super_central_charge(**single))
    yield Line("super_c_from_TGG", ws.three_point(stress, current, current, (2, 2, 1), **ring))
    yield Line("ghost_c_from_GG", string.ghosts.super_central_charge(**single))
    yield Line("critical_dimension_bosonic", ws.String().critical_dimension(**single))
    yield Line("critical_dimension_super", string.critical_dimension(**single))
    yield Line("su2_c_ring", ws.WZW("su2", 1).central_charge(**single))
    model = ws.WZW("su2", 3)
    yield Line("su2_hef_ring", model.structure_constant("h", "e", "f", **ring))
    yield Line("su2_TTT_ring", ws.three_point(*[model.stress_tensor] * 3, (2, 2, 2), **ring))
    points, psi, pair = (0, 1, 1 + 1j, -0.5 + 1j), ws.Majorana((192, 64)).psi, ws.BC((192, 64))
    yield Line("majorana_four_point", ws.correlator(*map(psi, points), **ring))
    placed = (field(z) for field, z in zip([pair.b, pair.c] * 2, points, strict=True))
    yield Line("bcbc_four_point", ws.correlator(*placed, **ring))
    fine = 256, 128
    yield Line("su2_c_point_split", ws.WZW("su2", 3, fine).sugawara_central_charge(samples=8))
    e, h, f = ws.WZW("su2", 1, fine).currents.values()
    wrong = ws.split_central_charge([(h / 12, h), (e / 3, f)], samples=8, **ring)
    yield Line("su2_c_wrong_ordering_2ef", wrong)
    yield Line("su3_c_point_split", ws.WZW("su3", 1, fine).sugawara_central_charge(samples=8))


def conditional() -> Iterator[Line]:
    yield Line("boson_c_conditional_iid", ws.FreeBoson().central_charge(samples=2000))
    yield Line("bc_c_conditional_iid", ws.BC().central_charge(samples=2000))
    yield Line("su2_primary_weight", ws.WZW("su2", 1).primary_weight(0.5, samples=2000))
    found = ws.FreeBoson(64, 0.1).vertex_dimension(0.5, samples=100_000)
    yield Line(
        "vertex_dimension_width_64", found, target=CASES["vertex_dimension_width_64"]["value"]
    )
    yield Line("Ramond weight", ws.ramond_weight(samples=2000), target=1 / 16)
    for kind in "bosonic", "super", "heterotic":
        yield Line(f"total c, {kind}", ws.String(kind).central_charge(samples=1000), target=0)


def narrow() -> Iterator[Line]:
    model = ws.WZW("su2", 1, 4, 0.5)
    yield Line("boson_c_width_4", ws.FreeBoson(4, 0.5).central_charge())
    yield Line("boson_c_width_8", ws.FreeBoson(8, 0.5).central_charge())
    yield Line("su2_c_width_4", model.central_charge())
    yield Line("su2_level_hh_width_4", model.measured_level("h", "h", directions=1))
    yield Line("su2_level_ef_width_4", model.measured_level("e", "f", directions=1))
    yield Line("bc_c_width_4", ws.BC(4, 0.5).central_charge(directions=1))


def amplitudes() -> Iterator[Line]:
    yield Line("veneziano", ws.veneziano(-3, -2.5), 0.005 * 4 / 15)
    yield Line("virasoro_shapiro", ws.virasoro_shapiro(-16 / 3, -16 / 3), 0.005 * 24.32)
    yield Line("four_gluon", ws.four_gluons(-1, -0.5), 0.005 * 2 / 3)
    yield Line("kz_block", ws.WZW("su2", 2).kz_block(0.3), 0.005 * 0.952)


def field() -> Iterator[Line]:
    yield Line("boson_c_field_average", ws.FreeBoson().central_charge("field", samples=800), 0.004)
    found = ws.WZW("su2", 1).central_charge("field", samples=1200)
    yield Line("su(2) c, level 1", found, 0.01, target=1 + found.regulator_bias)
    model, run = ws.WZW("su2", 3), {"estimator": "field", "samples": 200}
    yield Line("su2_c_field_average", model.central_charge("field", samples=1000), 0.01)
    yield Line("su2_level_ef_field_average", model.measured_level("e", "f", **run))
    yield Line("su2_level_hh_field_average", model.measured_level("h", "h", **run))
    yield Line("su2_hef_field_average", model.structure_constant("h", "e", "f", **run))


def main(chosen: list[str]) -> int:
    groups, failures = [quadrature, conditional, narrow, amplitudes, field], 0
    print(f"{'':28}{'measured':>17}{'target':>13}{'deviation':>11}{'seconds':>9}")
    for group in [group for group in groups if group.__name__ in chosen] or groups:
        start = time.perf_counter()
        for name, found, goal, target in group():
            target = found.target if target is None else target
            deviation, passed = (found.value - target) / found.error, found.error <= goal
            if name in CASES:
                wanted, tolerance = CASES[name]["value"], CASES[name]["tolerance"]
                if isinstance(wanted, list):
                    passed &= abs(found.imag.value - wanted[1]) <= tolerance
                    wanted = wanted[0]
                passed &= abs(found.value - wanted) <= tolerance
            shown = "quadrature"
            if found.estimator != "quadrature":
                shown, passed = f"{deviation:+.1f}σ", passed and found.reliable
                passed &= abs(deviation) <= 4
            failures += not passed
            now = time.perf_counter()
            print(
                f"{name:28}{found!s:>17}{target:>13.7g}{shown:>11}{now - start:>9.1f}"
                + "  FAILED" * (not passed),
                flush=True,
            )
            start = now
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
