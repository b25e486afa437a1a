"""Annotations of config fields: their valid ranges, as in `tau: Annotated[float, Range(0, 1)]`, and `Static`."""

import dataclasses
import math
from typing import Annotated, TypeVar


@dataclasses.dataclass(frozen=True)
class Range:
    """The finite numbers from `minimum` to `maximum`."""

    minimum: float = -math.inf
    maximum: float = math.inf
    exclude_minimum: bool = False
    exclude_maximum: bool = False

    def __contains__(self, value: float) -> bool:
        is_excluded = (self.exclude_minimum and value == self.minimum) or (
            self.exclude_maximum and value == self.maximum
        )
        return math.isfinite(value) and self.minimum <= value <= self.maximum and not is_excluded

    def __str__(self) -> str:
        lower = f"{'above' if self.exclude_minimum else 'at least'} {self.minimum}"
        upper = f"{'below' if self.exclude_maximum else 'at most'} {self.maximum}"
        bounds = [text for text, bound in ((lower, self.minimum), (upper, self.maximum)) if math.isfinite(bound)]
        return " and ".join(bounds) or "finite"


T = TypeVar("T")
STATIC = "static"
Static = Annotated[T, STATIC]  # a real-valued field that a program needs as a constant, such as one that sets a shape

PositiveInt = Annotated[int, Range(1)]
NonNegativeInt = Annotated[int, Range(0)]
PositiveFloat = Annotated[float, Range(0, exclude_minimum=True)]
NonNegativeFloat = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]
Discount = Annotated[float, Range(0, 1, exclude_maximum=True)]
Seed = Annotated[int, Range(0, 2**31 - 1)]
LayerCount = Annotated[int, Range(1, 256)]  # tracing a deeper network takes minutes
EpisodeCount = Annotated[int, Range(1, 100_000)]
