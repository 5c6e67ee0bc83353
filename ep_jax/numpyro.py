"""EP inside a NumPyro model: the latent values are integrated out, and NumPyro does the rest."""

import collections
import copy
import itertools
import warnings
from typing import Any

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array

try:
    import numpyro
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'ep_jax.numpyro needs NumPyro: pip install "ep_jax[numpyro]"', name=error.name
    ) from error
from numpyro import handlers, primitives
from numpyro.infer import hmc, initialization
from numpyro.util import is_prng_key

from ep_jax import trees
from ep_jax.engine.likelihood import Factors
from ep_jax.engine.status import Code, Status
from ep_jax.failure import advice
from ep_jax.families import Distribution
from ep_jax.infer import infer
from ep_jax.inputs import Numbers, concrete
from ep_jax.posterior import Posterior
from ep_jax.priors.base import Prior

__all__ = ["NUTS", "draw", "marginalize"]

# The first steps of a warm-up leap to absurd parameters, so a few failures mean nothing there.
# NumPyro gives up its search for a start after 100, so the reason comes before that.
_MANY_FAILURES = 50


def marginalize(
    name: str,
    prior: Prior | Distribution,
    factor: Factors,
    *,
    throw: bool = True,
    warn: bool = True,
    **options: Any,
) -> Posterior:
    """Add EP's log evidence to the model's log density, and return the posterior of the latents.

    It makes two sites: the factor `name`, and the deterministic `name + "_failed"`. Where EP fails
    the log density is NaN. So NumPyro tries another start, SVI's loss is NaN, and MCMC never
    accepts that point: use this module's `NUTS` to see which draws were turned back by one.
    Each evaluation of the model costs one `ep.infer`.

    Args:
        throw: if True, the posterior of a failed run shows NaN, and if False its last valid
            iterate. A failed run never raises here.
        warn: whether to give the reason for failures in a warning: at the first under SVI, and
            otherwise at the 50th, the 200th and so on. It takes a host callback, which runs only
            on a failure.
        **options: the other keywords of `ep.infer`.

    >>> import numpyro.distributions as dist
    >>> def model(x, y):
    ...     lengthscale = numpyro.sample("lengthscale", dist.LogNormal())
    ...     marginalize("f", ep.GP(ep.kernels.RBF(lengthscale), x), ep.factors.Probit(y))
    >>> data = [0.0, 50.0], [1, 0]
    >>> print(f"{numpyro.infer.log_likelihood(model, {'lengthscale': jnp.ones(1)}, *data)['f']}")
    [-1.386]
    """
    if not isinstance(name, str):
        raise TypeError(f"marginalize takes the site's name first, but got {type(name).__name__}")
    for plate in _active(numpyro.plate):
        raise ValueError(
            f"marginalize({name!r}) is inside the plate {plate.name!r}, which would count its "
            "evidence once for each entry. It covers all its rows: call it outside the plate"
        )
    post = infer(prior, factor, throw=False, **options)
    numpyro.factor(name, trees.nan_unless(post.status.ok, post.log_evidence))
    if recorders := _active(_Recorder):
        recorders[-1].note(post.status)
    else:
        numpyro.deterministic(f"{name}_failed", ~post.status.ok)
        if warn and not _predicting():
            _warn_of_failures(name, post, 1 if _active(handlers.replay) else _MANY_FAILURES)
    # NumPyro's first trace only finds the sites, but a distribution of NaN would raise in it.
    return trees.replace(post, _throw=bool(throw) and not _initializing())


def draw(name: str, post: Posterior, at: Numbers = None) -> Array | None:
    """Under `Predictive`, one joint draw of the latent values, recorded as the site `name`.

    With `at`, it is of the latent function at those inputs. Anywhere else it does nothing and
    returns `None`: MCMC has no new key for each draw's deterministic sites, and would repeat one
    noise in them all. It costs what `post.sample` does.

    >>> def model():
    ...     prior = ep.GP(ep.kernels.RBF(), [0.0, 1.0, 2.0])
    ...     draw("values", marginalize("f", prior, ep.factors.Probit([0, 1, 1])))
    >>> numpyro.infer.Predictive(model, num_samples=5)(jax.random.key(0))["values"].shape
    (5, 3)
    """
    if not _predicting():
        return None
    key: Any = numpyro.prng_key()
    return jnp.asarray(numpyro.deterministic(name, post.sample(key, 1, at)[0]))


_State = collections.namedtuple("_State", [*hmc.HMCState._fields, "ep_failed", "ep_status"])


class NUTS(hmc.NUTS):
    """NumPyro's NUTS, with a record for each draw of whether EP failed on its trajectory.

    A failure ends the trajectory as a divergence does, and many of them mean that the draws miss a
    part of the posterior. `mcmc.get_extra_fields()` has `"ep_failed"` beside `"diverging"`, and
    `extra_fields=["ep_status"]` adds the reasons. This takes the place of `marginalize`'s warning
    and of its site `name + "_failed"`, and needs no host callback.

    >>> import numpyro.distributions as dist
    >>> def model():
    ...     prior = ep.Normal(numpyro.sample("level", dist.Normal()), variance=1.0)
    ...     marginalize("f", prior, ep.factors.Gaussian([0.5, 1.5]))
    >>> mcmc = numpyro.infer.MCMC(NUTS(model), num_warmup=50, num_samples=50, progress_bar=False)
    >>> mcmc.run(jax.random.key(0))
    >>> print(mcmc.get_extra_fields()["ep_failed"].sum())
    0
    """

    @property
    def default_fields(self) -> Any:
        return (*super().default_fields, "ep_failed")

    def init(
        self,
        rng_key: Any,
        num_warmup: int,
        init_params: Any = None,
        model_args: Any = (),
        model_kwargs: Any = None,
    ) -> Any:
        if self._forward_mode_differentiation:
            # JAX cannot write to a reference from inside the `vmap` of `jacfwd`.
            raise ValueError(
                "ep_jax.numpyro.NUTS cannot keep its record with forward_mode_differentiation. "
                "EP does not need that mode; if your model does, use numpyro.infer.NUTS"
            )
        model = model_args, model_kwargs or {}
        if is_prng_key(rng_key):
            state = super().init(rng_key, num_warmup, init_params, *model)
        else:
            # Each vectorised chain needs a record of its own, so this kernel is set up for one
            # chain and `sample` maps it.
            state = hmc.NUTS.init(copy.copy(self), rng_key, num_warmup, init_params, *model)
            super().init(rng_key[0], num_warmup, jax.tree.map(lambda z: z[0], state.z), *model)
        zeros = jnp.zeros(jnp.shape(state.i), jnp.int32)
        return _State(*state, zeros != 0, Status(zeros, zeros))

    def sample(self, state: Any, model_args: Any, model_kwargs: Any) -> Any:
        if jnp.ndim(state.i):
            return jax.vmap(lambda own: self.sample(own, model_args, model_kwargs))(state)
        worst = jax.new_ref(jnp.zeros(2, jnp.int32))
        with _Recorder(worst):
            moved = super().sample(hmc.HMCState(*state[:-2]), model_args, model_kwargs)
        status = Status(*worst[...])
        return _State(*moved, ~status.ok, status)

    def postprocess_fn(self, model_args: Any, model_kwargs: Any) -> Any:
        # An accepted draw has not failed, and showing that would take one more run of EP.
        return _Recorder(None, super().postprocess_fn(model_args, model_kwargs))


class _Recorder(primitives.Messenger):
    """Takes over the record of failures from the runs inside it.

    Attributes:
        worst: the worst code so far and its site, or `None` to keep nothing. It is a reference,
            since NUTS's loops carry nothing of the model's.
    """

    def __init__(self, worst: Any, fn: Any = None) -> None:
        super().__init__(fn)
        self.worst = worst

    def note(self, status: Status) -> None:
        if self.worst is None:
            return
        before = self.worst[...]
        latest = jnp.stack([status.code, status.site])
        self.worst[...] = jnp.where(status.code > before[0], latest, before)


def _active(kind: type) -> list[Any]:
    """The handlers of this kind that the model is running under."""
    return [handler for handler in primitives._PYRO_STACK if isinstance(handler, kind)]


def _predicting() -> bool:
    return numpyro.get_mask() is False


def _initializing() -> bool:
    chosen = (
        getattr(h.substitute_fn, "func", h.substitute_fn) for h in _active(handlers.substitute)
    )
    return any(getattr(fn, "__module__", None) == initialization.__name__ for fn in chosen)


def _warn_of_failures(name: str, post: Posterior, limit: int) -> None:
    """Warn when the program that is being traced has failed here `limit` times."""
    failures, dtype = itertools.count(1), post.log_evidence.dtype

    def report(number: Any) -> None:
        # A warm-up may use up the first warning, so later failures get theirs too.
        if (count := next(failures)) not in ((1,) if limit == 1 else limit * 4 ** np.arange(12)):
            return
        code = Code(int(np.asarray(number)))
        effect = (
            "so SVI's loss is NaN, and its parameters too unless stable_update=True skips the step"
            if limit == 1
            else f"as {count - 1} runs before it did. MCMC cannot start at or move to such "
            "parameters; ep_jax.numpyro.NUTS records whether that goes on after the warm-up"
        )
        message = f"marginalize({name!r}): EP failed ({code.label}), {effect}."
        warnings.warn(f"{message} {advice(code, dtype)}", RuntimeWarning, stacklevel=1)

    code = concrete(post.status.code)
    if isinstance(code, Tracer):
        code = eqxi.unvmap_max(code)
        jax.lax.cond(code > Code.COMPLETED, lambda: jax.debug.callback(report, code), lambda: None)
    elif code > Code.COMPLETED:
        report(code)
