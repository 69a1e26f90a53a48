"""The one conversion of input to a `Batch`: for `Learner`, `Session` and `Stream`, and for what the server decodes.

Conversion refuses wrong types and shapes, and `check` wrong numbers. None and msgspec's UNSET both mean "left out".
A `naming`, such as "columns.{field}[{row}]", says how the sender would name a field in a refusal.
"""

from tdserve_client.inputs.batches import (
    listed,
    observation,
    observations,
    rows,
    sent_rows,
    transition,
    transitions,
)
from tdserve_client.inputs.checks import check, check_rows

__all__ = [
    "check",
    "check_rows",
    "listed",
    "observation",
    "observations",
    "rows",
    "sent_rows",
    "transition",
    "transitions",
]
