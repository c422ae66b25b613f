"""The commands `nnft field boson`, `wzw` and `string`."""

import json

import pytest

from nnft.report import _comparison
from nnft.report import worldsheet as reports


@pytest.mark.parametrize(
    ("line", "exact"),
    [
        ("boson --width 64 --samples 2000", 1),
        ("wzw --level 3 --estimator quadrature --width 96,32 --samples 8", 1.8),
        ("string --kind open --samples 256", 4 / 15),
    ],
    ids=lambda value: str(value).split()[0],
)
def test_commands_agree(run, monkeypatch, tmp_path, line, exact):
    figures = []
    monkeypatch.setattr(_comparison, "as_image", lambda figure: figures.append(figure) or "image")
    monkeypatch.setattr(reports, "_SCAN_NEURONS", 2**13)
    page = " --out page.html" * (not line.startswith("string"))
    status, out, _ = run(f"field {line} --json{page}")
    result = json.loads(out)
    assert (status, result["version"], result["passed"]) == (0, 1, True)
    first = result["measurements"][0]
    assert first["exact"] == pytest.approx(exact)
    assert first["networks"][0].keys() == {"design", "width", "uv", "ir"}
    if page:
        assert all(ax.lines for ax in figures[0].axes)
        text = (tmp_path / "page.html").read_text(encoding="utf-8")
        assert ("not Monte Carlo" in text) == ("quadrature" in line)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("wzw --level -2", "critical level"),
        ("boson --uv 5 --ir 1", "less than"),
        ("boson --width many", "whole numbers"),
        ("string --s 0", "diverges"),
        ("string --kind heterotic --s -3", "leave out"),
    ],
)
def test_commands_refuse(run, line, reason):
    status, out, error = run(f"field {line}")
    assert (status, out) == (2, "")
    assert reason in error
