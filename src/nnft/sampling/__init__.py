"""Monte Carlo over ensembles of random functions, with honest error bars."""

from nnft.sampling._autocorrelation import FEWEST_EFFECTIVE, chain_mean
from nnft.sampling._chain import Chain, Records
from nnft.sampling._chain_run import ChainRun, Named
from nnft.sampling._checkpoint import Section
from nnft.sampling._devices import device_memory, full_precision, on_cpu, one_blas_thread, workers
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import Cost, Ensemble, with_method
from nnft.sampling._estimate import Estimate, derive, jackknife, of_means, stack
from nnft.sampling._fingerprint import StandIn, fingerprint
from nnft.sampling._fit import PowerLaw, fit_power_law
from nnft.sampling._hardware import Hardware, cpu_barrier, hardware, jit_with_cpu_options
from nnft.sampling._measure import MIN_SAMPLES, cumulants, mean, measure, sample
from nnft.sampling._normal import next_key, normal, uniform_pairs
from nnft.sampling._progress import progress_bar
from nnft.sampling._run_chains import run_chains
from nnft.sampling._runner import gather, run, runs_here
from nnft.sampling._scope import Executor, device_kind, long_job, section, using
from nnft.sampling._user_code import (
    call_in_hand,
    edits_noticed,
    make_room_to_compile,
    notice_edits,
    state_of,
)

__all__ = [
    "FEWEST_EFFECTIVE",
    "MIN_SAMPLES",
    "Chain",
    "ChainRun",
    "Cost",
    "Ensemble",
    "Estimate",
    "Executor",
    "Hardware",
    "Named",
    "PowerLaw",
    "Records",
    "Section",
    "StandIn",
    "call_in_hand",
    "chain_mean",
    "collect",
    "cpu_barrier",
    "cumulants",
    "derive",
    "device_kind",
    "device_memory",
    "edits_noticed",
    "fingerprint",
    "fit_power_law",
    "full_precision",
    "gather",
    "hardware",
    "jackknife",
    "jit_with_cpu_options",
    "long_job",
    "make_room_to_compile",
    "mean",
    "measure",
    "next_key",
    "normal",
    "notice_edits",
    "of_means",
    "on_cpu",
    "one_blas_thread",
    "progress_bar",
    "run",
    "run_chains",
    "runs_here",
    "sample",
    "section",
    "stack",
    "state_of",
    "uniform_pairs",
    "using",
    "with_method",
    "workers",
]
