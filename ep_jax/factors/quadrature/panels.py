"""The rule for hard sites: Clenshaw–Curtis panels, of which the worst are split again and again.

The panels start out over a million standard deviations either way. All sizes are logarithms, so
the search climbs to a peak that is far away or narrow by the same steps that refine it.
"""

from typing import NamedTuple

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ep_jax import trees
from ep_jax.factors.quadrature.integrand import Integral, Integrand, accuracy, from_moments
from ep_jax.linalg import matmul

# A round splits the two worst panels in four.
_WORST, _PIECES = 2, 4
_NEW = _WORST * _PIECES
_ROUNDS = 48
_BREAKS = 8
# A peak that lies between nodes may be this many nats higher than anything suggests.
_SURPRISE = 25.0
# Within this many standard deviations of the cavity's mean, the factor must be defined.
_BULK = 7.0

_NODES = -np.cos(np.linspace(0, np.pi, 17))
# Rows of the inverse give the Chebyshev coefficients of the polynomial through the nodes.
_COEFFICIENTS = np.linalg.inv(np.polynomial.chebyshev.chebvander(_NODES, 16))
_WEIGHTS = (2 / (1 - np.arange(0, 17, 2) ** 2)) @ _COEFFICIENTS[::2]
_BASIS = np.column_stack([_WEIGHTS, _WEIGHTS * _NODES, _WEIGHTS * _NODES**2, *_COEFFICIENTS[-3:]])


class _Panel(NamedTuple):
    """The fields of a row in the table of panels. The row ends with the statistics' integrals.

    Attributes:
        lower, upper: offsets from the origin.
        scale: the log of the unit of `mass`, `first` and `second`.
        first, second: moments of the position within the panel, from −1 to 1.
        error: the log of an estimate of the error in the mass.
        slope_error: the same for the integral of the density's slope.
        peak: the log of the mass that a peak between two nodes may have.
        cavity: the log of the cavity's largest value times the width.
        factor: the largest log factor at the nodes.
        undefined: the largest log density in a panel where the factor is not always a number.
    """

    lower: Array
    upper: Array
    scale: Array
    mass: Array
    first: Array
    second: Array
    error: Array
    slope_error: Array
    peak: Array
    cavity: Array
    factor: Array
    undefined: Array


_FIELDS = len(_Panel._fields)


class _State(NamedTuple):
    rounds: Array
    table: Float[Array, "fields slots"]
    live: Bool[Array, " slots"]
    split: Bool[Array, " slots"]
    children: Float[Array, "2 new"]
    integral: Integral
    running: Bool[Array, ""]


def panels(
    site: Integrand, origin: Float[Array, ""], needed: Bool[Array, ""]
) -> tuple[Integral, Float[Array, "2 k"]]:
    """The integral, and the ends of the roughest panels. Positions are measured from `origin`."""
    first = lax.stop_gradient(_first_panels(site, origin))
    slots = jnp.arange(_NEW * _ROUNDS)

    def advance(state: _State) -> _State:
        starting = state.rounds < len(first)
        bounds = jnp.where(starting, trees.take(first, state.rounds), state.children)
        rows = jax.vmap(lambda ends: _measure(site, origin, *ends), 1, 1)(bounds)
        table = lax.dynamic_update_slice_in_dim(state.table, rows, _NEW * state.rounds, axis=1)
        live = (state.live & ~(state.split & ~starting)) | (slots // _NEW == state.rounds)
        integral, urgency = _combine(site, origin, table, live)

        worst = lax.top_k(jnp.where(live, urgency, -1).astype(jnp.float32), _WORST)[1]
        split = (slots == worst[0]) | (slots == worst[1])
        lower, upper = lax.stop_gradient(table[:2, worst, None])
        share = np.linspace(0, 1, _PIECES + 1, dtype=origin.dtype)
        edges = lower * (1 - share) + upper * share
        children = jnp.stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()])

        # A site that has finished keeps its answer, whatever the others in its chunk need.
        settled = integral._replace(error=jnp.maximum(integral.error, urgency.sum())).settled()
        running = state.running & ((state.rounds + 1 < len(first)) | ~settled)
        integral = trees.select(state.running, integral, state.integral)
        return _State(state.rounds + 1, table, live, split, children, integral, running)

    nothing = jnp.zeros(len(slots), bool)
    table = jnp.zeros((_FIELDS + site.statistics_size, len(slots)), origin.dtype)
    blank = trees.zeros_for(lambda: _combine(site, origin, table, nothing)[0])
    start = _State(jnp.int32(0), table, nothing, nothing, first[0], blank, needed)
    last = lax.while_loop(
        lambda state: (state.rounds < _ROUNDS) & eqxi.unvmap_any(state.running), advance, start
    )
    found, own = last.integral, _Panel._make(lax.stop_gradient(last.table[:_FIELDS]))
    errors = jnp.fmax(own.error, own.slope_error + jnp.log(lax.stop_gradient(found.variance)) / 2)
    heights = jnp.where(last.live, errors - jnp.log(own.upper - own.lower), -jnp.inf)
    roughest = lax.top_k(jnp.fmax(heights, -1e30).astype(jnp.float32), _BREAKS)[1]

    places = origin + jnp.stack([own.lower, own.upper])[:, roughest]

    # Mass at the very end means that the factor outgrows the cavity.
    room = jnp.minimum(found.mean - origin - first[0, 0, 0], first[-1, 1, -1] + origin - found.mean)
    unbounded = room < 20 * jnp.sqrt(found.variance) + site.cavity.std
    return found._replace(error=jnp.where(unbounded, jnp.inf, found.error)), places


def _first_panels(site: Integrand, origin: Array) -> Float[Array, "rounds 2 new"]:
    """Edges at the landmarks and across the cavity, closely spaced for an unknown factor."""
    marks = jnp.append(site.landmarks - origin, 0)
    outer = [8.0, 128.0, 2.0**20]
    least = 1 if site.smoothness is not None or site.log_concave else 22
    inner = least + -(least + len(marks) + 2 * len(outer) - 1) % _NEW
    z = np.concatenate([outer, np.negative(outer), np.linspace(-8, 8, inner + 2)[1:-1]])
    across = site.cavity.mean - origin + site.cavity.std * z.astype(origin.dtype)
    edges = jnp.sort(jnp.concatenate([across, jnp.where(jnp.isfinite(marks), marks, 0)]))
    return jnp.stack([edges[:-1].reshape(-1, _NEW), edges[1:].reshape(-1, _NEW)], axis=1)


def _measure(site: Integrand, origin: Array, lower: Array, upper: Array) -> Float[Array, " fields"]:
    """One panel's row of the table."""
    dtype, half = origin.dtype, (upper - lower) / 2
    share = ((1 + _NODES) / 2).astype(dtype)
    offsets = lower * (1 - share) + upper * share
    logs, slopes = site.tilted_at(origin, offsets)
    cavity = site.log_cavity(origin, offsets)

    # An edge may be a lone singular point, as 0 is for log|f|. Its neighbour then stands in.
    logs = jnp.where(logs < jnp.inf, logs, jnp.concatenate([logs[1:2], logs[1:-1], logs[-2:-1]]))
    undefined = ~(logs < jnp.inf) & (half > 0)
    logs = jnp.where(logs < jnp.inf, logs, -jnp.inf)
    in_bulk = jnp.abs(origin - site.cavity.mean + offsets) < _BULK * site.cavity.std

    # There is a peak between two nodes if the density still rises from the higher one.
    steps = jnp.diff(offsets)
    rise = jnp.where(logs[:-1] > logs[1:], slopes[:-1], -slopes[1:]) * steps
    higher = jnp.maximum(logs[:-1], logs[1:])
    peak = jnp.where((rise > 1) & (higher > -jnp.inf), higher + rise, -jnp.inf)

    alarm = jnp.where(undefined, jnp.where(in_bulk, jnp.inf, 0), -jnp.inf)
    columns = [logs, jnp.append(peak, -jnp.inf), cavity, logs - cavity, alarm]
    top, peak, cavity, factor, alarm = lax.stop_gradient(jnp.stack(columns)).max(axis=1)
    alarm = jnp.where(alarm == 0, top, alarm)

    full = logs > top - 80
    p = jnp.where(full, jnp.exp(logs - top), 0)
    steep = jnp.where(jnp.abs(slopes) < jnp.inf, p * slopes, 0)
    sums = matmul(jnp.stack([p, steep]), jnp.asarray(_BASIS, dtype))
    statistics = jnp.where(full, site.statistics_at(origin + offsets), 0)
    errors = jnp.log(lax.stop_gradient(jnp.abs(sums[:, 3:]).sum(axis=1))) + top
    sizes = jnp.log(half) + jnp.stack([top, *errors, peak, cavity])
    row = _Panel._make([lower, upper, sizes[0], *sums[0, :3], *sizes[1:], factor, alarm])
    return jnp.concatenate([jnp.stack(row), matmul(statistics, p * _WEIGHTS.astype(dtype))])


def _combine(
    site: Integrand, origin: Array, table: Array, live: Array
) -> tuple[Integral, Float[Array, " slots"]]:
    """The integral over the `live` panels, and each one's share in its error."""
    own = _Panel._make(table[:_FIELDS])
    middle, half = lax.stop_gradient(((own.upper + own.lower) / 2, (own.upper - own.lower) / 2))
    scales = jnp.stack([own.scale, own.factor, own.undefined])
    top, factor, undefined = lax.stop_gradient(jnp.where(live, scales, -jnp.inf)).max(axis=1)
    found = top > -jnp.inf
    heights = jnp.where(live & found, lax.stop_gradient(own.scale) - top, -jnp.inf)
    weights = jnp.exp(heights)

    mass, moment = matmul(jnp.stack([own.mass, middle * own.mass + half * own.first]), weights)
    offset = moment / mass
    away = middle - offset
    squares = away * (away * own.mass + 2 * half * own.first) + half**2 * own.second
    variance = matmul(squares, weights) / mass
    log_mass = top + jnp.log(mass)

    # A hidden peak is not feared where even the factor's largest value would not make it matter.
    unseen = jnp.minimum(own.peak, own.cavity + factor) + _SURPRISE
    # Until there is any mass, the widest panels near the cavity are searched.
    centred = own.cavity + site.cavity.log_prob(origin)
    errors = jnp.maximum(own.error, unseen)
    # A kink is a jump in the integrands of derivatives, which are wanted to fewer digits.
    wishes = jnp.fmax(errors, own.slope_error + jnp.log(variance) / 2 - 4)
    shares = jnp.where(found, jnp.stack([errors, wishes]) - log_mass, centred / 16)
    leverage = 1 + jnp.where(found, (jnp.abs(away) + half) ** 2 / jnp.abs(variance), 0)
    urgency = jnp.exp(jnp.minimum(jnp.where(live, shares, -jnp.inf), 30)) * jnp.fmin(leverage, 1e24)
    error = urgency[0].sum()

    cut_short = undefined + jnp.log(variance) / 2 > log_mass - accuracy(table.dtype).depth
    error = jnp.where(found, error, 0) + jnp.where(cut_short | (undefined == jnp.inf), jnp.inf, 0)
    expectations = matmul(table[_FIELDS:], weights) / mass
    integral = from_moments(site.cavity, origin, log_mass, offset, variance, error, expectations)
    return integral, lax.stop_gradient(urgency[1])
