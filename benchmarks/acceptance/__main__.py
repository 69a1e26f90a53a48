"""Check that the defaults give the right values with no tuning. Exits with 1 if any figure is missed.

    python -m benchmarks.acceptance [PART ...]

A part is a module of this package with a `main()`, which yields whether each of its figures is met.
"""

import sys
from importlib import import_module
from pkgutil import iter_modules

from threadpoolctl import threadpool_limits

from benchmarks import acceptance

names = [found.name for found in iter_modules(acceptance.__path__) if found.name != "__main__"]
modules = {name: import_module(f"{acceptance.__name__}.{name}") for name in names}
parts = {name: module.main for name, module in modules.items() if hasattr(module, "main")}
if not set(sys.argv[1:]) <= set(parts):
    sys.exit(f"the parts are {', '.join(parts)}")
threadpool_limits(1)
missed = sum(not met for name in sys.argv[1:] or parts for met in parts[name]())
sys.exit(f"{missed} missed" if missed else 0)
