"""Work out how long an observation is, bind each block to its positions, and refuse blocks that do not fit."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from tdserve.learning.encoders.blocks import BaseBlock, BiasBlock, BoundedBlock, RawBlock
from tdserve.learning.encoders.parts import MAX_FEATURES, MAX_GRID_INPUTS, Part, PointBumps, bind
from tdserve_client.errors import InvalidInput, TdserveError

INFINITE = 1e38  # Gymnasium writes the largest float32 where there is no bound


def reads_all(block: BaseBlock) -> bool:
    return block.inputs is None and not isinstance(block, BiasBlock)


def bind_blocks(blocks: Sequence[BaseBlock], features: int | None, index_base: int) -> tuple[int, list[Part[Any]]]:
    """How many values of an observation the blocks read, and their parts."""
    if not blocks:
        raise _invalid("an encoder needs at least one block", "encoder")
    inputs = _count_inputs(blocks, features, index_base)
    parts = [bind(block, inputs, index_base) for block in blocks]
    total = 0
    for number, part in enumerate(parts):
        field = f"encoder[{number}]"
        _check_lengths(part, inputs, field)
        if isinstance(part.block, BoundedBlock):
            _check_bounds(part, field)
        total += part.features
        _check_size(part, total, field)
    if features not in (None, total):
        raise _invalid(f"features is {features}, but the encoder makes {total}; leave features out", "features")
    return inputs, parts


def _count_inputs(blocks: Sequence[BaseBlock], features: int | None, index_base: int) -> int:
    named = max((max(block.inputs) + 1 - index_base for block in blocks if block.inputs), default=0)
    reading_all = [block for block in blocks if reads_all(block)]
    fewest = max(named, 1)
    if not reading_all:
        return fewest
    lengths = [len(values) for block in reading_all for values in block.per_input().values()]
    if listed := next((length for length in lengths if length > 1), None):
        return listed
    if features is not None:

        def count(inputs: int) -> int:
            return sum(bind(block, inputs, index_base).features for block in blocks)

        inputs = bisect_left(range(MAX_FEATURES + 1), features, lo=fewest, key=count)
        return inputs if count(inputs) == features else fewest
    if not lengths and not named:
        number = next(number for number, block in enumerate(blocks) if isinstance(block, RawBlock))
        example = [index_base, index_base + 1]
        detail = f"raw cannot tell how long an observation is: give it inputs, such as {example}, or give features"
        raise _invalid(detail, f"encoder[{number}].inputs")
    return fewest


def _check_lengths(part: Part[Any], inputs: int, field: str) -> None:
    reads = len(part.positions)
    for slot, position in enumerate(part.block.inputs or ()):
        if not 0 <= position - part.index_base < inputs:
            span = f"positions count from {part.index_base}, and the blocks describe {inputs} values"
            raise _invalid(f"there is no input {position}: {span}", f"{field}.inputs[{slot}]")
    lists = {name: values for name, values in part.block.per_input().items() if len(values) > 1}
    if isinstance(part, PointBumps):
        lists |= {f"centers[{number}]": point for number, point in enumerate(part.block.centers)}
    for name, values in lists.items():
        if len(values) != reads:
            detail = f"{name} has length {len(values)}, but the block reads {_span(part)}"
            raise InvalidInput("wrong_length", detail, field=f"{field}.{name}")


def _check_bounds(part: Part[Any], field: str) -> None:
    lows, highs = part.block.low, part.block.high
    for axis in range(max(len(lows), len(highs))):
        low_slot, high_slot = axis % len(lows), axis % len(highs)
        low, high = lows[low_slot], highs[high_slot]
        for name, slot, bound in (("low", low_slot, low), ("high", high_slot, high)):
            if not abs(bound) < INFINITE:
                detail = f"{part.label(axis)} needs a finite {name}, not {bound:g}: give the range that it really takes"
                raise _invalid(detail, f"{field}.{name}[{slot}]")
        if low >= high:
            detail = f"{part.label(axis)} has low {low:g} and high {high:g}; high must be greater"
            raise _invalid(detail, f"{field}.high[{high_slot}]")


def _check_size(part: Part[Any], total: int, field: str) -> None:
    block = f"{part.block.type} over {_span(part)}"
    if total > MAX_FEATURES:
        detail = f"{block} takes the encoder past the limit of {MAX_FEATURES} features: make it coarser"
        raise InvalidInput("too_many_features", f"{detail}, or split its inputs among blocks", field=field)
    if part.grid and len(part.positions) > MAX_GRID_INPUTS:
        raise _invalid(f"{block} is past the limit of {MAX_GRID_INPUTS} inputs to a grid", field)


def _span(part: Part[Any]) -> str:
    count = len(part.positions)
    labels = ", ".join(part.label(axis) for axis in range(min(count, 4))) + (", ..." if count > 4 else "")
    return f"{count} input{'' if count == 1 else 's'} ({labels})"


def _invalid(detail: str, field: str) -> TdserveError:
    return InvalidInput("invalid_encoder", detail, field=field)
