"""A progress bar that is fed from inside a compiled loop."""

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, Real
from tqdm.auto import tqdm

_bars: dict[str, tqdm] = {}


def report(
    unit: str,
    count: Int[Array, ""],
    name: str,
    value: Real[Array, ""],
    running: Bool[Array, ""],
    wanted: Bool[Array, ""] | bool = True,
) -> None:
    """Show `count` units done and a named value. A batch shows its largest of each, in one bar."""

    def show(count: Array, value: Array, running: Array) -> None:
        if unit not in _bars:
            _bars[unit] = tqdm(desc="ep_jax", unit=f" {unit}")
        bar = _bars[unit]
        bar.set_postfix_str(
            f"{name} {value.item():{'.3g' if value.dtype.kind == 'f' else 'd'}}", refresh=False
        )
        bar.update(max(int(count) - bar.n, 0))  # tqdm throttles its own output
        if not running:
            _bars.pop(unit).close()

    state = _largest(count), _largest(value), eqxi.unvmap_any(running)
    jax.lax.cond(wanted, lambda: jax.debug.callback(show, *state), lambda: None)


def report_problems(waiting: Int[Array, ""], size: int) -> None:
    report("problems", size - waiting, "waiting", waiting, waiting > 0)


@jax.custom_batching.custom_vmap
def _largest(x: Array) -> Array:
    return x


@_largest.def_vmap
def _(size: int, batched: list[bool], x: Array) -> tuple[Array, bool]:
    return _largest(jnp.nanmax(x, axis=0)), False
