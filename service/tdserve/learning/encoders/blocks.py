"""The blocks of the `encoder` setting, as users write them."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, TypeAdapter

from tdserve.learning.settings.scalars import unboxed, whole

T = TypeVar("T")


def _listed(value: Any) -> Any:
    value = unboxed(value)
    return list(value) if isinstance(value, list | tuple | range) else [value]


Count = Annotated[int, Field(strict=True, ge=1), BeforeValidator(whole)]
Position = Annotated[int, Field(strict=True, ge=0, lt=2**24), BeforeValidator(whole)]
Bound = Annotated[float, Field(strict=True), BeforeValidator(unboxed)]  # the encoder refuses infinity, naming the input
Coordinate = Annotated[Bound, Field(allow_inf_nan=False)]
Share = Annotated[float, Field(strict=True, gt=0, allow_inf_nan=False), BeforeValidator(unboxed)]
Several = Annotated[list[T], Field(min_length=1, fail_fast=True), BeforeValidator(_listed)]
OneOrSeveral = Annotated[Several[T], PlainSerializer(unboxed)]

_COUNTS: TypeAdapter[list[int]] = TypeAdapter(Several[Count])
_POINTS: TypeAdapter[list[list[float]]] = TypeAdapter(Annotated[list[Several[Coordinate]], Field(fail_fast=True)])


def _is_nested(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) > 0 and isinstance(value[0], list | tuple)


def _counts_or_points(value: Any) -> Any:
    """Choose the form here, so that a mistake gets one error and not one for each form."""
    if _is_nested(value):
        return _POINTS.validate_python(value)
    if any(isinstance(count, float) and not count.is_integer() for count in _listed(value)):
        raise ValueError("must be a count for each input, such as [8, 8], or points, such as [[0.2], [0.7]]")
    return _COUNTS.validate_python(value)


Centers = Annotated[
    list[int] | list[list[float]],
    BeforeValidator(_counts_or_points, json_schema_input_type=int | list[int] | list[list[float]]),
    PlainSerializer(lambda centers: centers if _is_nested(centers) else unboxed(centers)),
]


class BaseBlock(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    type: str
    inputs: Several[Position] | None = Field(None, description="The observation's positions to read; all by default.")

    def per_input(self) -> dict[str, list[Any]]:
        """The settings that hold a value for each input, or one value for all."""
        return {}


class BiasBlock(BaseBlock):
    """One feature that is always 1."""

    type: Literal["bias"]


class RawBlock(BaseBlock):
    """The inputs themselves."""

    type: Literal["raw"]


class OneHotBlock(BaseBlock):
    """A table: one feature for each combination of whole-numbered inputs."""

    type: Literal["one_hot"]
    size: OneOrSeveral[Count]

    def per_input(self) -> dict[str, list[Any]]:
        return {"size": self.size}


class BoundedBlock(BaseBlock):
    low: Several[Bound]
    high: Several[Bound]

    def per_input(self) -> dict[str, list[Any]]:
        return {"low": self.low, "high": self.high}


class TilesBlock(BoundedBlock):
    """Shifted grids, each with one active cell."""

    type: Literal["tiles"]
    tilings: Count = 8
    tiles: OneOrSeveral[Count] = [8]

    def per_input(self) -> dict[str, list[Any]]:
        return super().per_input() | {"tiles": self.tiles}


class FourierBlock(BoundedBlock):
    """Cosines of every frequency from 0 to `order` in each input."""

    type: Literal["fourier"]
    order: Annotated[int, Field(strict=True, ge=0), BeforeValidator(whole)]


class RbfBlock(BoundedBlock):
    """Gaussian bumps, on a grid or at listed points. `width` is their sigma as a share of each range."""

    type: Literal["rbf"]
    centers: Centers
    width: OneOrSeveral[Share] | None = None

    @property
    def on_grid(self) -> bool:
        return not _is_nested(self.centers)

    def per_input(self) -> dict[str, list[Any]]:
        centers: Any = self.centers if self.on_grid else self.centers[0]
        return super().per_input() | {"centers": centers} | ({"width": self.width} if self.width else {})


BLOCKS: dict[str, type[BaseBlock]] = {
    "bias": BiasBlock,
    "raw": RawBlock,
    "one_hot": OneHotBlock,
    "tiles": TilesBlock,
    "fourier": FourierBlock,
    "rbf": RbfBlock,
}


def _with_type(block: Any) -> Any:
    if isinstance(block, BaseBlock):
        return block
    if not isinstance(block, dict) or unboxed(block.get("type")) not in tuple(BLOCKS):
        raise ValueError(f"must be an object whose type is one of {', '.join(BLOCKS)}")
    return block | {"type": unboxed(block["type"])}


Block = Annotated[
    BiasBlock | RawBlock | OneHotBlock | TilesBlock | FourierBlock | RbfBlock,
    Field(discriminator="type"),
    BeforeValidator(_with_type),
]
