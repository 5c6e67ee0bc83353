"""Print benchmark tables as Markdown. JAX_PLATFORMS picks the device."""

import argparse
import functools
import os
import platform
import subprocess
import sys
import venv

from benchmarks.harness import ROOT, print_table
from benchmarks.tables import TABLES

# In a process of its own, as JAX would keep most of a GPU's memory for this one.
_DESCRIBE = "import jax; print(f'JAX {jax.__version__} on {jax.devices()[0].device_kind}')"


@functools.cache
def gpy_python():
    """GPy needs older versions of NumPy and SciPy, so it gets an environment of its own."""
    folder = ROOT / ".venv-gpy"
    venv.create(folder, with_pip=True)
    install = ["-m", "pip", "install", "--quiet", "GPy==1.16.1", "matplotlib", "scikit-learn"]
    subprocess.run([folder / "bin" / "python", *install], check=True)
    return folder / "bin" / "python"


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("tables", nargs="*", help=f"any of {', '.join(TABLES)}; by default all")
    names = parser.parse_args().tables or list(TABLES)
    for name in set(names) - TABLES.keys():
        parser.error(f"there is no table {name!r}")

    device = subprocess.check_output([sys.executable, "-c", _DESCRIBE], text=True).strip()
    print(
        f"{device}; {os.cpu_count()} {platform.machine()} cores; Python {platform.python_version()}"
    )
    for name in names:
        print_table(TABLES[name].__doc__, TABLES[name](gpy_python))


if __name__ == "__main__":
    main()
