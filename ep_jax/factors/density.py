"""Factors on one number that give their log density, and leave the moments to quadrature."""

import abc
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from ep_jax.compilation import compiled
from ep_jax.factors.base import Factor, Power, Tilted, is_one, tilt_one
from ep_jax.factors.quadrature import Integral, Integrand, integrate
from ep_jax.families import Normal
from ep_jax.families.normal import normal, normal_site


class Density(Factor):
    """A factor on one number. To write one, declare its fields and give `log_density`.

    It then works at any power. A site costs 32 to 256 evaluations, or a few thousand if it is hard.

    >>> class Logistic(ep.factors.Density):
    ...     '''Logistic noise'''
    ...     y: jax.Array = ep.field("data")
    ...     def log_density(self, f):
    ...         return jax.scipy.stats.logistic.logpdf(self.y - f)
    >>> print(f"{ep.infer(ep.Normal(0.0, variance=1.0), Logistic([2.0])).mean:.3f}")
    0.556
    """

    @abc.abstractmethod
    def log_density(self, f: Array) -> Float[Array, ""]: ...

    def log_kernel(self, f: Array) -> Array:
        """`log_density` less `log_constant`, which then need not be computed at every node."""
        return self.log_density(f)

    def log_constant(self) -> Array | float:
        return 0.0

    def landmarks(self) -> Float[Array, " k"]:
        """Where one site's factor may have a narrow peak, a kink or a jump, the likeliest first.

        By default they are the numbers in the site's fields, the log of the first, and zero.
        """
        own = [x for name, x in self.arrays().items() if name not in ("mask", "weight")]
        marks = jnp.concatenate([jnp.ravel(x) for x in own if jnp.size(x) <= 2] + [jnp.zeros(1)])
        return jnp.append(marks, jnp.log(jnp.where(marks[0] > 0, marks[0], 1)))

    def smoothness(self) -> Float[Array, ""] | float | None:
        """A promise that saves nodes: the factor's Fourier transform falls as `exp(−this · ω)`."""
        return None

    def has_closed_form(self, power: Power) -> bool:
        """Whether `closed_form` gives the moments at this power, and quadrature is not needed."""
        return False

    def closed_form(self, cavity: Normal, power: Power) -> Tilted:
        raise NotImplementedError

    def integrand(self, cavity: Normal, power: Power) -> Integrand:
        landmarks = jax.lax.stop_gradient(self.landmarks()).astype(cavity.mean.dtype)

        def log_factor(f: Array) -> Array:
            return power * self.log_kernel(f).astype(f.dtype)

        return Integrand(cavity, log_factor, landmarks, self.log_concave, self.smoothness())

    def tilt(self, cavity: Normal, power: Power) -> Tilted:
        if self.has_closed_form(power):
            return self.closed_form(cavity, power)
        return tilt_one(self, cavity, power)

    def tilt_each(self, cavities: Normal, power: Power) -> Tilted:
        if self.has_closed_form(power):
            return Factor.tilt_each(self, cavities, power)
        return _by_quadrature(self, cavities, None if is_one(power) else jnp.asarray(power))

    def integrals(
        self, describe: Callable[[Any, Normal, Any], Integrand], cavities: Normal, rows: Any
    ) -> tuple[Integral, Bool[Array, " n"]]:
        """Integrate `describe(one site's factor, its cavity, its row of rows)` at every site."""
        fields = self.per_site()
        shared = self.updated(**dict.fromkeys(fields))
        fields = {name: x for name, x in fields.items() if name not in ("mask", "weight")}
        return integrate(
            lambda shared, own: describe(shared.updated(**own[0]), *own[1:]),
            shared,
            (fields, cavities, rows),
        )


@compiled
def _by_quadrature(factor: Density, cavities: Normal, power: Float[Array, " n"] | None) -> Tilted:
    """Under a `jit` of its own, it is traced once however often a program tilts."""
    found, doubtful = factor.integrals(
        lambda own, cavity, power: own.integrand(cavity, 1.0 if power is None else power),
        cavities,
        power,
    )
    constant = jax.vmap(lambda row: factor.updated(**row).log_constant(), axis_size=len(doubtful))
    log_normalizer = found.log_normalizer + constant(factor.per_site()) * (
        1 if power is None else power
    )
    ratio = normal_site(found.precision, found.precision * found.mean + found.slope)
    return Tilted(log_normalizer, normal(found.mean, found.variance), ratio, found.error, doubtful)
