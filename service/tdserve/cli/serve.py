"""`tdserve serve`."""

import gc
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def _option(name: str, text: str, **more: Any) -> Any:
    return typer.Option(f"--{name}", envvar=f"TDSERVE_{name.upper().replace('-', '_')}", help=text, **more)


def _size(text: str) -> int:
    """Such as 64MiB, 1.5G or 1000000. Every unit is a power of 1,024."""
    parts = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(?:i?b?)", text.strip().lower())
    size = int(float(parts[1]) * _UNITS[parts[2]]) if parts else 0
    if size < 1:
        raise typer.BadParameter(f"{text!r} is not a size such as 64MiB or 2GiB")
    return size


def _size_option(name: str, text: str) -> Any:
    return _option(name, text, parser=_size, metavar="SIZE")


def serve(
    host: Annotated[str, _option("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _option("port", "The port to listen on.", min=0, max=65535)] = 8000,
    store: Annotated[str, _option("store", "A SQLite file, a postgresql:// URL, or memory.")] = "tdserve.db",
    sync: Annotated[Literal["normal", "always"], _option("sync", "always: survive a power cut too.")] = "normal",
    max_memory: Annotated[
        int | None, _size_option("max-memory", "For all sessions. Default: half of what there is.")
    ] = None,
    max_message: Annotated[int | None, _size_option("max-message", "In MessagePack. Default: 64MiB.")] = None,
    max_json_message: Annotated[int | None, _size_option("max-json-message", "In JSON. Default: 16MiB.")] = None,
    max_features: Annotated[int, _option("max-features", "In a session.", min=1, max=2**24)] = 2**24,
    max_matrix_features: Annotated[
        int, _option("max-matrix-features", "Where a matrix is kept.", min=1, max=2**13)
    ] = 4096,
    token: Annotated[str | None, _option("token", "Require this token. Safer in the environment.")] = None,
    no_auth: Annotated[bool, _option("no-auth", "Listen beyond loopback without a token.")] = False,
    allow_host: Annotated[list[str] | None, _option("allow-host", "Another Host name to answer to.")] = None,
    allow_origin: Annotated[list[str] | None, _option("allow-origin", "A web origin that may call.")] = None,
    log_level: Annotated[Literal["info", "warning", "error"], _option("log-level", "How much to log.")] = "info",
) -> None:
    """Run the server."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # sessions share the cores; one solve must not spin on them all
    gc.set_threshold(50_000)  # imports and messages make many objects, and few cycles
    from tdserve.api.options import Options
    from tdserve.api.server import run

    options = Options(
        host=host,
        port=port,
        store=store,
        sync_always=sync == "always",
        max_memory=max_memory or _available_memory() // 2,
        max_message=max_message or 64 * 2**20,
        max_json_message=max_json_message or 16 * 2**20,
        max_features=max_features,
        max_matrix_features=max_matrix_features,
        token=(token or "").strip() or None,
        no_auth=no_auth,
        allow_hosts=_split(allow_host),
        allow_origins=_split(allow_origin),
        log_level=log_level,
    )
    run(options)


def _split(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or () for part in value.split(",") if part.strip()]


def _available_memory() -> int:
    """The least of the machine's memory, the container's, and what the process may still map."""
    import psutil

    limits: list[int] = [psutil.virtual_memory().total]
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    if sys.platform == "win32":
        return min(limits)
    import resource

    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        if (cap := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(cap - psutil.Process().memory_info().vms, 2**24))
    return min(limits)
