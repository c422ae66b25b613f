"""Monte Carlo over ensembles of random functions, with honest error bars."""

from nnft.jobs.entry import long_job, using
from nnft.jobs.runner import gather, run
from nnft.sampling._chains.chain import Chain
from nnft.sampling._chains.run_chains import run_chains
from nnft.sampling._ensemble import Cost, Ensemble
from nnft.sampling._expect import expect
from nnft.sampling._measure import cumulants, mean, measure, sample
from nnft.sampling._statistics.autocorrelation import chain_mean
from nnft.sampling._statistics.estimate import Estimate, derive, stack
from nnft.sampling._statistics.jackknife import jackknife, of_means
from nnft.sampling._statistics.power_law import fit_power_law

__all__ = [
    "Chain",
    "Cost",
    "Ensemble",
    "Estimate",
    "chain_mean",
    "cumulants",
    "derive",
    "expect",
    "fit_power_law",
    "gather",
    "jackknife",
    "long_job",
    "mean",
    "measure",
    "of_means",
    "run",
    "run_chains",
    "sample",
    "stack",
    "using",
]
