"""No kernel is taken from the cache after a change to what it is made of, and none needs a cache."""

import importlib
import os
import pkgutil
import subprocess
import sys
from types import FunctionType, ModuleType

import numpy as np
import pytest

import tdserve
from tdserve.learning.kernels import jit

OTHER = """
from typing import NamedTuple
import numpy as np
from tdserve.learning.kernels.jit import inlined
BY_MODULE, DEEP, PAIR, SINGLE, TABLE, WORD, KIND = 1, 2.0, (3, 4), np.float32(5), np.array([6, 7]), "x", np.int32
class Named(NamedTuple):
    first: float
    second: float = 8.0
@inlined
def deepest(x, default=9):
    return KIND(x * DEEP + PAIR[1] + SINGLE + TABLE[0] + len(WORD)) + Named(x).second + default
@inlined
def callee(x):
    return deepest(x) + sum([n * NESTED for n in range(10)])
NESTED, UNUSED = 11, 12
"""
CHANGES = {
    "a constant reached through its module": ("= 1, 2.0", "= 0, 2.0"),
    "a constant of a callee's callee": ("2.0", "2.5"),
    "a constant's type": ("2.0", "2"),
    "a tuple": ("(3, 4)", "(3, 5)"),
    "a NumPy number": ("float32(5)", "float32(6)"),
    "an array": ("[6, 7]", "[6, 8]"),
    "a string": ('"x"', '"xy"'),
    "a type of number": ("np.int32", "np.int64"),
    "a named tuple's fields": ("first: float", "zeroth: float"),
    "a named tuple's default": ("8.0", "8.5"),
    "a default argument": ("default=9", "default=8"),
    "an operator": ("x * DEEP", "x / DEEP"),
    "a literal": ("range(10)", "range(9)"),
    "a constant in a comprehension": ("= 11,", "= 10,"),
}


def key(source):
    other = ModuleType("tdserve.other")
    exec(source, vars(other))
    scope = {"other": other, "callee": other.callee}
    exec("def function(x): return callee(x) + other.BY_MODULE", scope)
    return jit.cache_key(scope["function"])


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_change_in_another_file_changes_the_key(before, after):
    assert OTHER.count(before) == 1
    assert key(OTHER.replace(before, after)) != key(OTHER)


def test_the_key_does_not_change_without_cause():
    assert key("\n\n" + OTHER.replace(", 12", ", 13")) == key(OTHER)


def kernels():
    for found in pkgutil.walk_packages(tdserve.__path__, "tdserve."):
        if found.name.startswith(("tdserve.learning.", "tdserve.wire.")):
            for value in vars(importlib.import_module(found.name)).values():
                if isinstance(value, FunctionType) and value.__code__.co_filename == jit.__file__:
                    yield from [value.__wrapped__] if hasattr(value, "__wrapped__") else []


def constants(function, seen):
    """Where each constant that a function or its callees use is kept, found by another route than the key's."""
    for scope in (function.__globals__, *(vars(m) for m in modules(function))):
        for name in scope.keys() & function.__code__.co_names:
            value = getattr(scope[name], "py_func", scope[name])
            if isinstance(value, FunctionType) and value not in seen:
                seen.add(value)
                yield from constants(value, seen)
            elif isinstance(value, int | float | np.number):
                yield scope, name


def modules(function):
    used = (function.__globals__.get(name) for name in function.__code__.co_names)
    return [value for value in used if isinstance(value, ModuleType) and value.__name__.startswith("tdserve")]


def test_the_key_of_every_kernel_follows_each_of_its_constants(monkeypatch):
    tried = set()
    for function in sorted(set(kernels()), key=lambda function: function.__module__):
        before = jit.cache_key(function)
        for scope, name in constants(function, set()):
            if (place := (scope["__name__"], name)) not in tried:
                tried.add(place)
                with monkeypatch.context() as patch:
                    patch.setitem(scope, name, 1.5 * scope[name] + 1)
                    assert jit.cache_key(function) != before, (function.__name__, *place)
    assert ("tdserve.learning.algorithms.gradient.guard", "PATIENCE") in tried


def test_a_kernel_runs_where_no_cache_can_be_written(tmp_path):
    """A file stands where each of the cache's folders would be, which stops root too."""
    for name in "__pycache__", "home":
        (tmp_path / name).touch()
    (tmp_path / "program.py").write_text(
        "from tdserve.learning.kernels.jit import INT, kernel\n"
        "@kernel(INT)\ndef double(x):\n    return 2 * x\n"
        "print(double(21))"
    )
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "home"))
    run = subprocess.run([sys.executable, tmp_path / "program.py"], env=os.environ | nowhere, capture_output=True)
    assert run.stdout == b"42\n", run.stderr.decode()
    assert not list(tmp_path.rglob("*.nbi"))
