import os
from pathlib import Path

import jax
import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer


@pytest.fixture(autouse=True)
def _float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def float32(_float64):
    """JAX as it is by default."""
    with jax.enable_x64(False):
        yield


@pytest.fixture(params=["float64", "float32"])
def dtype(request, _float64):
    with jax.enable_x64(request.param == "float64"):
        yield np.dtype(request.param)


@pytest.fixture(scope="session")
def breast_cancer():
    X, y = load_breast_cancer(return_X_y=True)
    return (X - X.mean(axis=0)) / X.std(axis=0), y


@pytest.fixture
def data_folder():
    if "EP_JAX_DATA" not in os.environ:
        pytest.skip("EP_JAX_DATA does not name the folder of published data sets")
    return Path(os.environ["EP_JAX_DATA"])


@pytest.fixture
def compilations():
    """A list that grows with each XLA compilation."""
    seen = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)
