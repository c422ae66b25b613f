"""Every sampled reference value of the field theories: measured, exact and the deviation in σ.

Usage: python examples/fields.py [free] [interacting] [conformal] [topology]
The exit status is 1 if a value is more than four errors from its reference, if an error is
unreliable, or if one is larger than its target. The tests check the calculated values.
"""

import json
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import nnft
from nnft import fields, sampling

REFERENCE = Path(__file__).parent.parent / "tests" / "reference" / "fields.json"
CASES = {case["name"]: case for case in json.loads(REFERENCE.read_text())["cases"]}
VALUES = {name: case["value"] for name, case in CASES.items()}
ALL = [(0, 1, 2, 3)]
MILLION = 10**6


class Line(NamedTuple):
    name: str
    measured: sampling.Estimate | float
    exact: float
    exact_error: float = 0.0
    """Where the reference was itself sampled or rounded."""
    target: float = math.inf
    """The largest error allowed."""


def points(name: str) -> np.ndarray:
    return np.array(CASES[name]["setting"]["points"], float)


def at_distance(field: fields.Field, r: float) -> sampling.Estimate:
    """⟨φ(0)²⟩ and ⟨φ(0)φ(r)⟩."""
    return nnft.measure(field, np.outer([0, r], np.eye(field.dim)[0]), 2, MILLION)[0]


def free() -> Iterator[Line]:
    for dim in range(1, 5):
        found = at_distance(fields.FreeScalar(dim, 1.0, 10.0, 4, "rayleigh"), 1)
        yield Line(f"massive K(1), d = {dim}", found[1], VALUES[f"kernel_smooth_d{dim}"][1])
    for cutoff, exact in zip((10, 20, 40, 80), VALUES["kernel_sharp_d4_ringing"], strict=True):
        field = fields.FreeScalar(4, 1.0, cutoff, 8, "rayleigh", regulator="sharp")
        yield Line(f"sharp K(1), Λ = {cutoff}", at_distance(field, 1)[1], exact)
    field = fields.PowerLawField(3, 1.3, 0.2, 4, "rayleigh")
    yield Line("power law K(0.7)", at_distance(field, 0.7)[1], VALUES["kernel_power_law"])
    x = points("cosnet_G4c")
    for law, exact in zip(("fixed", "rayleigh", "gaussian"), VALUES["cosnet_G4c"], strict=True):
        found = nnft.measure(fields.FreeScalar(2, 1.0, 4.0, 4, law), x, 4, 2 * MILLION, at=ALL)
        yield Line(f"cos-net G4c, {law}", found[0], exact)
    source = CASES["cosnet_Z"]["setting"]["source_weights"]
    found = fields.measure_generating_functional(fields.FreeScalar(2, 1, 4, 4), x, source, MILLION)
    yield Line("Z[J]", found, VALUES["cosnet_Z"], 5e-5)
    uniform = fields.CosNet(fields.Radial(2, lambda k: 1 / (k**2 + 1), 10, "uniform"), 8)
    kurtosis = nnft.measure(uniform, x[:1], 4, 2 * MILLION, normalize=True)[0, 0, 0, 0]
    yield Line("uniform q, E A⁴/K₀²", (8 * kurtosis + 3) / 1.5, VALUES["uniform_frequency_penalty"])
    for name in "gauss", "erf", "relu":
        net, x = fields.ShallowNet(name, 2, 3, 1.0, 0.5), points(f"{name}_net")
        two, four = VALUES[f"{name}_net"]
        yield Line(f"{name} net K", nnft.measure(net, x, 2, MILLION)[0, 1], two)
        rounding = 1e-4 if name == "relu" else 1e-7
        yield Line(f"{name} net G4c", nnft.measure(net, x, 4, MILLION, at=ALL)[0], four, rounding)
        yield Line("  calculated", nnft.correlator(net, x, 4, at=ALL)[0], four, rounding)


def interacting() -> Iterator[Line]:
    for coupling in 2.4, 24:
        _, gap, *exact = VALUES[f"oscillator_lambda_{coupling}"]
        run = fields.Oscillator(1, coupling, 4).run(rtol=9e-4)
        yield Line(f"oscillator G(0), λ = {coupling}", run.phi2, exact[0], target=1e-3 * exact[0])
        yield Line("  G(1)", run.correlator[8], exact[1])
        yield Line("  G(2)", run.correlator[16], exact[2])
        yield Line("  gap", run.gap, gap)
    run = fields.Oscillator(1, 24, 4, modes=16, tail=False).run(4000)
    yield Line("  G(0) without the tail", run.phi2, VALUES["oscillator_no_tail_correction"], 4e-4)
    for beta, exact in zip((4, 16), VALUES["reweighting_ess_fraction"], strict=False):
        once, twice = (
            fields.Oscillator(1, c, beta, 16 * beta).reweight(seed=c).log_partition_function
            for c in (24, 48)
        )
        yield Line(f"ESS share, β = {beta}", sampling.derive(np.exp, 2 * once - twice), exact)
    modes, names = fields.ModeNet(16, 32), CASES["finite_width_bias"]["setting"]["cases"]
    nets = [fields.CosNet(modes.spectrum, n, a) for a in ("fixed", "rayleigh") for n in (8, 32)]
    references = zip(VALUES["finite_width_bias"], VALUES["finite_width_first_order"], strict=True)
    for name, net, (biased, slope) in zip(names, [*nets, modes], references, strict=True):
        region = None if net is modes else fields.Box(16, 129, periodic=True)
        theory = fields.Interacting(net, fields.Quartic(2.4), region)
        yield Line(f"G(0), {name}", theory.reweight().phi2, biased, 5e-4)
        free = fields.Interacting(net, fields.Quartic(0), region).reweight(observables=PRODUCT)
        yield Line("  dG(0)/dλ", (free.phi2 * free.phi4 - free.product) * 16 / 24, slope)
    lattices = [
        ("phi4_2d_L3", (0, 0), 1e-3),
        ("phi4_2d_L8", (2e-4, 0.008), 5e-4),
        ("phi4_2d_L16_ordered", (3e-4, 0.16), 4e-4),
    ]
    for name, errors, rtol in lattices:
        setting, exact = CASES[name]["setting"], VALUES[name]
        run = fields.LatticePhi4((setting["L"],) * 2, setting["m2"], setting["lambda"]).run(
            rtol=rtol
        )
        yield Line(f"⟨φ²⟩, L = {setting['L']}", run.phi2, exact[0], errors[0], 1e-3 * exact[0])
        yield Line("  χ", run.chi, exact[1], errors[1])


PRODUCT = {"product": lambda phi: (phi**2).mean() * (phi**4).mean()}


def conformal() -> Iterator[Line]:
    x, names = points("cft_four_point"), CASES["cft_four_point"]["setting"]["cases"]
    nodes = [fields.ConformalNode(3, d, law) for d in (-1, -2) for law in ("gaussian", "sphere")]
    for name, node, exact in zip(names, nodes, VALUES["cft_four_point"], strict=True):
        found = node.measure_moment(x, 2 * MILLION)
        yield Line(f"⟨1234⟩, {name}", found.real, exact)
        yield Line("  imaginary part", found.imag, 0)
    for count, exact in zip((2, 3), VALUES["cft_two_three_point"], strict=True):
        yield Line(f"{count} points, n=2", nodes[2].measure_moment(x[:count], MILLION).real, exact)
    yield Line("g, sum", nodes[2].sum(4).measure_g(x, 4 * MILLION), VALUES["cft_sum_of_nodes"])
    product = nodes[0] * nodes[0]
    yield Line("g, product", product.measure_g(x, 2 * MILLION), VALUES["cft_product_of_nodes"])
    for (delta, count), exact in zip([(-2, 1), (-2, 2), (-3, 2)], VALUES["defect"], strict=True):
        found = fields.DefectNode(3, 1, delta).measure_moment(points("defect")[:count], 2 * MILLION)
        yield Line(f"defect, n={-delta}, {count} point(s)", found.real, exact)


def topology() -> Iterator[Line]:
    for stiffness, exact in zip((0.5, 0.752), VALUES["villain_L4"], strict=True):
        run = fields.Villain(4, stiffness).run(4000)
        yield Line(f"Villain Y, L = 4, K = {stiffness}", run.helicity, exact[0])
        yield Line("  ⟨cos⟩", run.correlator[1], exact[1])
    errors = [(2e-4, 4e-4, 6e-4), (3e-5,) * 3, (0.013, 0.07, 0.35)]
    for column, size in enumerate((8, 16, 32)):
        run = fields.Villain(size, 0.752).run(3000)
        for row, name in enumerate(("helicity", "vortex_density", "chi")):
            exact = VALUES["villain_critical"][row][column]
            yield Line(f"Villain {name}, L = {size}", run[name], exact, errors[row][column])
    found = fields.locate_transition(fields.Villain, (8, 32), atol=0.002).stiffness
    yield Line("Villain K_c", found, VALUES["villain_Kc"], target=0.002)
    run = fields.XY(4, 1.1199).run(8000)
    yield Line("XY Y, L = 4", run.helicity, VALUES["xy_L4"][0], 1e-4)
    yield Line("  ⟨cos⟩", run.correlator[1], VALUES["xy_L4"][1], 1e-4)
    found = fields.locate_transition(fields.XY, (16, 48), atol=0.002).temperature
    yield Line("XY T_BKT", found, VALUES["xy_TBKT"], target=0.002)
    skew = fields.check_duality(1.7, 0.3 + 1.1j)
    yield Line("Z(R)", skew.direct.partition_function, VALUES["torus_partition_function"])
    yield Line("Z(1/R)", skew.dual.partition_function, VALUES["torus_partition_function"])
    square = fields.check_duality(2**0.5)
    yield Line("⟨w²⟩, R² = 2", square.direct.winding_variance, VALUES["winding_variance"][0])
    yield Line("⟨w²⟩, R² = ½", square.dual.winding_variance, VALUES["winding_variance"][1])
    yield Line("duality sum rule", square.sum_rule, 1 / (2 * math.pi))


def main(chosen: list[str]) -> int:
    groups, failures = [free, interacting, conformal, topology], 0
    print(f"{'':34}{'measured':>16}{'exact':>13}{'deviation':>11}{'seconds':>9}")
    for group in [group for group in groups if group.__name__ in chosen] or groups:
        start = time.perf_counter()
        for name, measured, exact, exact_error, target in group():
            sampled = isinstance(measured, sampling.Estimate)
            value, error = (measured.value, measured.error) if sampled else (measured, 0)
            deviation = (value - exact) / math.hypot(error, exact_error)
            failed = not (
                abs(deviation) <= 4 and error <= target and (not sampled or measured.reliable)
            )
            failures += failed
            shown, now = str(measured) if sampled else f"{measured:.7g}", time.perf_counter()
            print(
                f"{name:34}{shown:>16}{exact:>13.7g}{deviation:>+10.1f}σ{now - start:>9.1f}"
                + "  FAILED" * failed,
                flush=True,
            )
            start = now
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
