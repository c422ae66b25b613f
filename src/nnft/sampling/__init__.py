"""Monte Carlo over ensembles of random functions, with honest error bars."""

from nnft.sampling._autocorrelation import FEWEST_EFFECTIVE, chain_mean
from nnft.sampling._chain import Chain, Records
from nnft.sampling._chain_run import ChainRun, Named
from nnft.sampling._draws import collect
from nnft.sampling._ensemble import Cost, Ensemble, with_method
from nnft.sampling._estimate import Estimate, derive, jackknife, stack
from nnft.sampling._fit import PowerLaw, fit_power_law
from nnft.sampling._measure import MIN_SAMPLES, cumulants, mean, measure, sample
from nnft.sampling._normal import next_key, normal
from nnft.sampling._run_chains import run_chains
from nnft.sampling._runner import device_kind, one_blas_thread, progress_bar, run, workers

__all__ = [
    "FEWEST_EFFECTIVE",
    "MIN_SAMPLES",
    "Chain",
    "ChainRun",
    "Cost",
    "Ensemble",
    "Estimate",
    "Named",
    "PowerLaw",
    "Records",
    "chain_mean",
    "collect",
    "cumulants",
    "derive",
    "device_kind",
    "fit_power_law",
    "jackknife",
    "mean",
    "measure",
    "next_key",
    "normal",
    "one_blas_thread",
    "progress_bar",
    "run",
    "run_chains",
    "sample",
    "stack",
    "with_method",
    "workers",
]
