"""Interacting theories: a network's parameter density, deformed by a local potential."""

import math
from dataclasses import replace
from typing import Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jaxtyping import PRNGKeyArray
from numpy.typing import ArrayLike

from nnft import _checks, sampling
from nnft._checks import Entries
from nnft._files import PathLike
from nnft._memory import DEFAULT_MEMORY, Memory
from nnft.errors import InputError, NoTheoryError
from nnft.fields import _arguments as arguments
from nnft.fields._field import choose_entries
from nnft.fields._free.mode_net import LatticeNet, ModeNet, TorusNet
from nnft.fields._from_moments import FromMoments
from nnft.fields._interacting.box import Box, region_averages, region_values
from nnft.fields._interacting.density_check import check_density
from nnft.fields._interacting.hmc import Hamiltonian
from nnft.fields._interacting.mode_chain import ModeChain
from nnft.fields._interacting.network_chain import NetworkChain
from nnft.fields._interacting.perturbation import first_order
from nnft.fields._interacting.potential import Potential, Quartic, check_bounded, energy_density
from nnft.fields._interacting.resolution import check_box, with_enough_points
from nnft.fields._interacting.reweight import Reweighted, reweighted
from nnft.fields._network import Network
from nnft.fields._products import first_component, multiply
from nnft.fields._shapes import ComponentTuples, Correlators, Factors, Points, PointTuples, Values
from nnft.jobs.edits import notice_edits
from nnft.jobs.scope import Executor
from nnft.sampling import Estimate
from nnft.sampling._chains.chain import Observables
from nnft.sampling._chains.chain_run import ChainRun
from nnft.sampling._ensemble import Cost
from nnft.sampling._options import ChainSettings, MomentOptions

MOST_SEPARATIONS = 17
_MEASURING_CHAINS = 16
_REWEIGHTED_SAMPLES = 100_000


class Interacting(FromMoments):
    """The density P(θ) exp(−∫V(φ_θ))/Z, with the integral over a finite region.

    Deforming the density of the parameters is the construction of Demirtas et al. (2023).

    Args:
        field: The free network. A `ModeNet` or `LatticeNet` gives a local theory. Random
            frequencies add a non-local bias of order 1/width.
        potential: A `Quartic`, or any JAX function that gives V at each point of φ.
        region: A `Box`. Leave it out for a network on a torus, which has its own.

    Examples:
        On one site φ is a standard normal number, and λφ⁴/24 changes ⟨φ²⟩ by −λ/2:

        >>> from nnft import fields
        >>> theory = fields.Interacting(fields.LatticeNet(1), fields.Quartic(coupling=0.1))
        >>> print(theory.first_order([[0]]).round(6))
        [[-0.05]]
    """

    field: Network
    potential: Quartic | Potential
    region: Box

    def __init__(
        self, field: Network, potential: Quartic | Potential, region: Box | None = None
    ) -> None:
        if not isinstance(field, Network) or field.measures_itself:
            raise InputError(
                f"Interactions need a real network with parameters, such as a ModeNet, a CosNet "
                f"or a NetworkField, but got {type(field).__name__}."
            )
        if isinstance(field, TorusNet) != (region is None):
            raise InputError(
                "The potential acts on a finite region. Give `region=fields.Box(lengths, points)`, "
                "unless the network lives on a torus, which is then the region."
            )
        _checks.concrete("Interacting(…)", (field, potential, region))
        notice_edits(field, potential)
        potential = _checks.frozen("potential", potential)
        if isinstance(field, TorusNet):
            stiffness = 1 / (field.lengths.prod() * field.spectrum.weights.max())
            check_bounded(potential, field.outputs, stiffness)
            if isinstance(field, ModeNet):
                field = with_enough_points(field, potential)
            region = Box(field.lengths.tolist(), field.grid, periodic=True)
        elif not isinstance(region, Box) or region.weights.ndim != field.dim:
            raise InputError(f"`region` must be a Box with {field.dim} side(s), like the field.")
        else:
            check_bounded(potential, field.outputs, 0.0)
            check_box(field, potential, region)
        self.dim, self.field, self.potential, self.region = field.dim, field, potential, region

    @property
    def separations(self) -> np.ndarray:
        """On a torus: the distances along the first axis at which a run measures `correlator`."""
        points = self.region.weights.shape[0]
        count = min(points // 2 + 1, MOST_SEPARATIONS)
        sites = np.geomspace(1, points // 2 + 1, count).round().astype(int) - 1
        return self.region.nodes[..., 0].reshape(points, -1)[np.maximum(sites, np.arange(count)), 0]

    def _dropped_modes(self, separations: np.ndarray) -> np.ndarray:
        """What modes that the network lacks add to the correlator at these separations."""
        return np.zeros(len(separations))

    def checked(self, x: ArrayLike) -> np.ndarray:
        return self.field.checked(x)

    def draw(self, key: PRNGKeyArray, x: Points) -> Values:
        raise InputError(
            "An interacting theory has no independent draws. Use its `run`, whose `keep` saves "
            "configurations, or its `reweight` or `measure`."
        )

    def cumulants(self, points: PointTuples, components: ComponentTuples) -> Correlators:
        raise NoTheoryError(
            "An interacting theory has no exact correlators. Use nnft.measure, or add its "
            "`first_order` to the correlator of the free theory."
        )

    def _chain(
        self, probes: np.ndarray | None, factors: Factors | None, clusters: bool | None
    ) -> Hamiltonian:
        """The chain for this theory. With `probes`, it records products of φ at those points."""
        clusters = None if clusters is None else _checks.flag("clusters", clusters)
        if not (isinstance(self.field, LatticeNet) and isinstance(self.potential, Quartic)):
            if clusters:
                raise InputError("Cluster moves need a lattice and a Quartic potential.")
            clusters = False
        if not isinstance(self.field, TorusNet):
            chain = NetworkChain(self.field, self.potential, self.region, probes, factors)
            check_density(self.field)
            return chain
        separations = self.separations
        return ModeChain.of(
            self.field,
            self.potential,
            separations,
            self._dropped_modes(separations),
            probes,
            factors,
            clusters,
        )

    @sampling.long_job("steps", "max_steps", "memory")
    def run(
        self,
        steps: int | None = None,
        seed: int = 0,
        *,
        clusters: bool | None = None,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
        **options: Unpack[ChainSettings],
    ) -> ChainRun:
        """Run Hybrid Monte Carlo, and warn if it has not converged.

        Args:
            steps: Records per chain. Left out, it runs until it has converged.
            seed: Equal seeds give equal runs.
            clusters: Whether lattice φ⁴ adds cluster reflections. Left out, the warm-up decides.
            executor: Where the chains run, as for `nnft.measure`.
            checkpoint: A file that keeps the work. More `steps` or a finer precision extend it.
            options: Those of `sampling.run_chains`. A precision applies to `phi2`, and
                `observables` are functions of φ on the region's grid.

        Returns:
            `phi2` and `phi4`, and on a torus `chi`, `magnetization`, `binder` and `correlator`.
            `chi` and `correlator` are those of one component.
        """
        run = sampling.run_chains(self._chain(None, None, clusters), steps, seed, **options)
        if not isinstance(self.field, TorusNet) or self.field.outputs == 1:
            return run
        # The chain records the sum over components, as checkpoints hold it.
        chi, components = run.chi, self.field.outputs
        return replace(
            run,
            estimates=run.estimates | {"chi": replace(chi / components, reliable=chi.reliable)},
            history=run.history | {"chi": run.history["chi"] / components},
        )

    @sampling.long_job("memory")
    def reweight(
        self,
        samples: int = _REWEIGHTED_SAMPLES,
        seed: int = 0,
        *,
        observables: Observables | None = None,
        memory: Memory = DEFAULT_MEMORY,
        executor: Executor = None,
        checkpoint: PathLike | None = None,
    ) -> Reweighted:
        """Weight free draws by exp(−S_int). It refuses if they are worth fewer than 256.

        It measures `phi2`, `phi4` and `observables`, a dict of JAX functions of φ on the region's
        grid. The other options are those of `nnft.measure`.
        """
        observables = arguments.functions("observables", observables)
        return self._reweight(None, None, observables, samples, seed, memory)

    def _reweight(
        self,
        probes: np.ndarray | None,
        factors: Factors | None,
        observables: Observables,
        samples: int,
        seed: int,
        memory: Memory,
    ) -> Reweighted:
        if {"phi2", "phi4"} & set(observables):
            raise InputError("Rename the observables phi2 and phi4: those are always measured.")
        sites = self.region.weights.size
        cost = Cost(4 * sites * self.field.outputs, 32 * sites * self.field.outputs)
        if not isinstance(self.field, TorusNet):
            cost = self.field.cost((sites, self.dim))
        record = Partial(
            _record, self, self._dropped_modes(np.zeros(1)), probes, factors, dict(observables)
        )
        return reweighted(record, cost, samples, seed, memory)

    def sample_moments(
        self,
        x: np.ndarray,
        factors: Factors,
        samples: int | None,
        seed: int,
        **options: Unpack[MomentOptions],
    ) -> Estimate:
        """By `method` "hmc", the default, or "reweight". Both work in float64."""
        _checks.choice("estimator", options.pop("estimator", "auto"), ("auto", "plain"))
        _checks.float_type(options.pop("dtype", "float64"))
        method, memory = options.pop("method", "auto"), options.pop("memory", DEFAULT_MEMORY)
        if options:
            raise InputError(f"Measuring an interacting theory takes no `{min(options)}`.")
        if _checks.choice("method", method, ("auto", "hmc", "reweight")) == "reweight":
            samples = _REWEIGHTED_SAMPLES if samples is None else samples
            found = self._reweight(x, factors, {}, samples, seed, memory)["moments"]
        else:
            steps = None
            if samples is not None:
                steps = math.ceil(_checks.integer("samples", samples, 256) / _MEASURING_CHAINS)
            chain = self._chain(x, factors, None)
            run = sampling.run_chains(chain, steps, seed, chains=_MEASURING_CHAINS, memory=memory)
            found = run["moments"]
        return found * np.array([[1], [0]])  # the imaginary parts are zero

    def first_order(
        self,
        x: ArrayLike,
        order: int = 2,
        *,
        at: Entries | None = None,
        memory: Memory = DEFAULT_MEMORY,
    ) -> np.ndarray:
        """The change of a connected correlator to first order in a `Quartic`, at this width."""
        if not isinstance(self.potential, Quartic):
            raise NoTheoryError("Perturbation theory needs a Quartic potential. Use `run`.")
        x = self.checked(x)
        entries, layout = choose_entries(len(x), _checks.integer("order", order, 1, 4), at, memory)
        return self._first_order(x, entries, self.potential)[layout]

    def _first_order(self, x: np.ndarray, entries: np.ndarray, potential: Quartic) -> np.ndarray:
        field, region = self.field, self.region
        rule = region.nodes.reshape(-1, self.dim), region.weights.ravel()
        gaussian = isinstance(field, TorusNet)
        return first_order(
            field.cumulants, field.outputs, potential, x, entries, rule, gaussian=gaussian
        )


def _record(
    theory: Interacting,
    tail: Array,
    probes: Points | None,
    factors: Array | None,
    observables: Observables,
    key: PRNGKeyArray,
) -> tuple[Array, dict[str, Array]]:
    """The interaction S_int of one free draw, and its observables."""
    field, region = theory.field, theory.region
    params = field.init(key, float)
    if isinstance(field, TorusNet):
        values = field.grid_values(params)
    else:
        values = region_values(field, params, region)
    found = region_averages(values, region.weights, tail[0])
    found |= {name: jnp.asarray(function(values)) for name, function in observables.items()}
    if probes is not None and factors is not None:
        found["moments"] = multiply(first_component(field.apply(params, probes)), factors)
    return jnp.sum(region.weights * energy_density(theory.potential, values, field.outputs)), found
