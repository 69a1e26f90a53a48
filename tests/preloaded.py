"""All that a server loads before it listens. The process that tests' servers are forked from imports this."""

import tdserve.api.server
import tdserve.cli  # noqa: F401
from tdserve.learning.kernels import jit

jit.compile_all()
