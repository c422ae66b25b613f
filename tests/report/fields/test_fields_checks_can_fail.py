"""Each comparison of `nnft field` says DISAGREE once the theory that it samples is broken."""

import json

import jax
import pytest

from nnft import fields
from nnft import worldsheet as ws
from nnft.fields._conformal import nodes
from nnft.fields._free import cos_net
from nnft.fields._interacting import mode_chain
from nnft.worldsheet._amplitudes import four_point
from nnft.worldsheet._theories import strings, wzw


def scaled(owner, name, factor):
    """Multiply what a function, method or property returns."""

    def breaking(monkeypatch):
        original = getattr(owner, name)
        function = original.fget if isinstance(original, property) else original
        broken = lambda *given: factor * function(*given)  # noqa: E731
        monkeypatch.setattr(owner, name, broken if function is original else property(broken))

    return breaking


def wrong_weights(monkeypatch):
    original = fields.CompactBoson.action

    def action(boson, w, j):  # where the table is built, and not in compiled code
        return original(boson, w, j) * (1 if isinstance(w, jax.Array) else 1.3)

    monkeypatch.setattr(fields.CompactBoson, "action", action)


def wrong_stress_tensor(monkeypatch):
    original = ws.FreeBoson.dot
    monkeypatch.setattr(ws.FreeBoson, "dot", lambda *given: 1.2 * original(*given))


def wrong_currents(monkeypatch):
    original = wzw._su2
    monkeypatch.setattr(wzw, "_su2", lambda level, *rest: original(level + 1, *rest))


def wrong_ghosts(monkeypatch):
    monkeypatch.setattr(strings, "BC", lambda *network: ws.BC(*network, weight=2.5))


def wrong_exponents(monkeypatch):
    original = four_point._exponents
    monkeypatch.setattr(four_point, "_exponents", lambda a, b, c: original(a + 1, b, c))


# Broken JAX code gets sizes of its own, so that it shares no compiled program with another test.
DUALITY = "duality --samples 20000"
BREAKAGES = {
    "neurons": (
        "scalar --dim 1 --width 5",
        scaled(cos_net.CosNet, "output_weights", 1.1),
        "⟨φ(0)φ(",
    ),
    "action": ("phi4 --dim 1 --size 7", scaled(mode_chain.ModeChain, "_potential", 2), "∂S/∂φ"),
    "oscillator": ("phi4 --beta 1.1", scaled(mode_chain.ModeChain, "_potential", 3), "G("),
    "node": ("cft --dim 5 --delta -1 --samples 20000", scaled(nodes, "dot", 1.1), "⟨12⟩"),
    "eta": (DUALITY, scaled(fields.CompactBoson, "_oscillators", 1234), "Z(R)"),
    "amplitudes": (f"{DUALITY} --tau2 1.4", scaled(fields.CompactBoson, "amplitudes", 1.2), "Z(R)"),
    "windings": (DUALITY, wrong_weights, "Z(R)/Z(1/R)"),
    "boson": ("boson --estimator quadrature", wrong_stress_tensor, "c"),
    "currents": ("wzw --estimator quadrature", wrong_currents, "k from"),
    "ghosts": ("string --kind heterotic --samples 256", wrong_ghosts, "critical dimension"),
    "momenta": ("string --samples 256", wrong_exponents, "Veneziano"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_theory_fails_its_comparison(run, monkeypatch, name):
    line, breaking, row = BREAKAGES[name]
    breaking(monkeypatch)
    status, out, _ = run(f"field {line} --json")
    failed = [r["name"] for r in json.loads(out)["rows"] if abs(r["deviation"] or 0) > 4]
    assert status == 1 and any(row in label for label in failed)
