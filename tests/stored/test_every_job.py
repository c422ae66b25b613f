"""Every job of the first release goes on from the checkpoint that it wrote."""

import dataclasses
import json
import lzma
from contextlib import contextmanager

import jax
import numpy as np
import pytest

import nnft
from nnft.jobs import runner
from tests.stored import every_job
from tests.stored.every_job import JOBS, outline

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="the files were made on a CPU"),
    pytest.mark.filterwarnings("ignore::nnft.errors.NnftWarning"),  # of short runs
]


def numbers(result):
    """Every number in a result, in order."""
    if isinstance(result, nnft.Estimate):
        result = result.value, result.error, result.samples
    elif dataclasses.is_dataclass(result):
        result = [getattr(result, field.name) for field in dataclasses.fields(result)]
    elif hasattr(result, "born_radius"):  # from `perturbation`
        result = result.linear, result.self_energy
    elif isinstance(result, dict):
        result = [value for key, value in result.items() if key != "seconds"]
    if isinstance(result, list | tuple):
        return np.concatenate([[], *map(numbers, result)])
    array = np.asarray(result)
    return array.ravel() if array.dtype.kind in "biufc" else np.zeros(0)


@contextmanager
def counting():
    """A list with an entry for each chunk that is calculated."""
    chunks = []

    @contextmanager
    def bar(label, steps):
        yield lambda: chunks.append(label)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "progress_bar", bar)
        yield chunks


def continues(job, path, reused):
    stored = outline(path)
    with counting() as remaining:
        resumed = job.call(**job.first, checkpoint=path)
    added = outline(path)["sections"] != stored["sections"]
    if job.more:
        resumed = job.call(**job.more, checkpoint=path)
    with counting() as total:
        fresh = job.call(**job.more or job.first, checkpoint=path.with_name("fresh.ckpt"))
    assert numbers(fresh).size
    np.testing.assert_allclose(numbers(resumed), numbers(fresh), rtol=1e-7, atol=1e-10)
    if reused:
        assert not added
        assert len(remaining) < len(total)


def would_continue(job, stored, path, reused, extended):
    """A file that is written today has the same names, so the stored one would be found."""
    job.call(**job.first, checkpoint=path)
    today = outline(path)
    assert (today["job"], today["arguments"]) == (stored["job"], stored["arguments"])
    if extended:
        today["sections"] = {name: today["sections"][name] for name in stored["sections"]}
    if reused:
        assert today["sections"] == stored["sections"]


@pytest.mark.parametrize("name", JOBS)
def test_a_released_checkpoint_continues(name, tmp_path, request):
    if name in every_job.COMPILED and not request.config.getoption("quick_compile"):
        pytest.skip("this job's checkpoint belongs to --quick-compile")
    job, path, reused = JOBS[name], tmp_path / "run.ckpt", name not in every_job.REDONE
    if (whole := every_job.file_of(name, ".ckpt.xz")).exists():
        path.write_bytes(lzma.decompress(whole.read_bytes()))
        continues(job, path, reused)
    elif (outlined := every_job.file_of(name, ".json")).exists():
        stored = json.loads(outlined.read_text())
        would_continue(job, stored, path, reused, name in every_job.EXTENDED)
    else:
        assert not whole.parent.exists()
        pytest.skip("this job's checkpoint belongs to other versions of Python or its libraries")
