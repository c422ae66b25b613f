"""Monte Carlo over ensembles of random functions, with honest error bars."""

from nnft.sampling._autocorrelation import FEWEST_EFFECTIVE, chain_mean
from nnft.sampling._chain import Chain, Records
from nnft.sampling._chain_run import ChainRun, Named
from nnft.sampling._checkpoint import Section
from nnft.sampling._devices import device_memory, full_precision, on_cpu, one_blas_thread, workers
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import Cost, Ensemble, with_method
from nnft.sampling._estimate import Estimate, derive, jackknife, of_means, stack
from nnft.sampling._fit import PowerLaw, fit_power_law
from nnft.sampling._hardware import Hardware, cpu_barrier, hardware, jit_with_cpu_options
from nnft.sampling._measure import MIN_SAMPLES, cumulants, mean, measure, sample
from nnft.sampling._normal import next_key, normal, uniform_pairs
from nnft.sampling._progress import progress_bar
from nnft.sampling._run_chains import run_chains
from nnft.sampling._runner import gather, run, runs_here
from nnft.sampling._scope import Executor, device_kind, long_job, section, using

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
    "chain_mean",
    "collect",
    "cpu_barrier",
    "cumulants",
    "derive",
    "device_kind",
    "device_memory",
    "fit_power_law",
    "full_precision",
    "gather",
    "hardware",
    "jackknife",
    "jit_with_cpu_options",
    "long_job",
    "mean",
    "measure",
    "next_key",
    "normal",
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
    "uniform_pairs",
    "using",
    "with_method",
    "workers",
]
