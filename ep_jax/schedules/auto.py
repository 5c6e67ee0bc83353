import os
import jax.numpy as jnp
from ep_jax.engine.schedule import *
from ep_jax.engine.step import damp
from ep_jax.schedules.anderson import settle
E=lambda k,d: float(os.environ.get(k,d))
class Auto(Iterative):
    has_start = True
    def start(self, problem):
        return settle(problem.likelihood, problem.structure.sketch(), problem.structure.marginals(), E("G0",0.02)*problem.likelihood.size**.5, int(E("M0",12)))
    def init(self, problem, key): return None
    def step(self, problem, iterate, last, state):
        s = problem.structure.response(iterate.sites, iterate.conditioned, iterate.factorization)
        return Move(settle(problem.likelihood, s, iterate.conditioned.cavities, jnp.maximum(E("G1",0.01)*jnp.minimum(last.gap,1)**2,1e-7), int(E("M1",24))), 1.0), None
