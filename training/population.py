"""Populations: runs that differ only in seed and real-valued hyperparameters, and so can train as one program.

An algorithm's `train` receives a view of the members' configs, in which reading a field that varies raises
`NotBatchable`. `Run` calls `init` and `epoch` with a view in which those fields are traced scalars. Code that needs a
concrete value therefore never sees another member's: it raises, and the population is split by that field.
"""

import copy
import dataclasses
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from edge_of_reach.errors import UserError
from edge_of_reach.ranges import STATIC
from edge_of_reach.training import storage
from edge_of_reach.training.config import RunConfig, flatten_config, get_annotations

C = TypeVar("C", bound=RunConfig)
MEMBER_FIELDS = ("seed", "run_dir")  # these vary within a population, and are never traced


class NotBatchable(BaseException):
    """The fields in `args` must be equal within a program. It is no `Exception`, so that no handler hides it."""


@dataclasses.dataclass
class Population:
    configs: Sequence[Any]
    errors: dict[int, UserError] = dataclasses.field(default_factory=dict)  # of the members that cannot start, by index

    def get_varying_names(self) -> list[str]:
        names = [*MEMBER_FIELDS, *get_batchable_names(type(self.configs[0]))]
        return [name for name in names if len({getattr(config, name) for config in self.configs}) > 1]

    def make_view(self, values: Mapping[str, Any] = {}) -> Any:
        """A config with the shared fields and `values`. It skips validation, so `values` may be traced."""

        def make_property(name: str) -> property:
            def get_value(_: Any) -> Any:
                if name not in values:
                    raise NotBatchable(name)
                return values[name]

            return property(get_value)

        view, cls = copy.copy(self.configs[0]), type(self.configs[0])
        namespace = {name: make_property(name) for name in self.get_varying_names()}
        object.__setattr__(view, "__class__", type(cls.__name__, (cls,), namespace | {"population": self}))
        return view


def get_batchable_names(cls: type) -> list[str]:
    """The algorithm's own fields of type float that are not annotated `Static`."""

    def is_batchable(annotation: Any) -> bool:
        first, *others = typing.get_args(annotation) or [None]
        is_wrapper = typing.get_origin(annotation) is typing.Annotated or others == [type(None)]
        return annotation is float or (is_wrapper and STATIC not in others and is_batchable(first))

    shared_names = {field.name for field in dataclasses.fields(RunConfig)}
    names = [field.name for field in dataclasses.fields(cls) if field.name not in shared_names]
    return [name for name in names if is_batchable(get_annotations(cls)[name])]


def group_indices(
    cls: type, settings: Sequence[Mapping[str, Any]], static_names: Collection[str] = ()
) -> list[list[int]]:
    """The indices of the flattened configs `settings`, grouped by the program that can train them."""
    batched_names = {*MEMBER_FIELDS, *get_batchable_names(cls)} - {*static_names}
    groups: dict[str, list[int]] = {}
    for index, values in enumerate(settings):
        # None changes the program, except in `run_dir`.
        key = {
            name: value
            for name, value in values.items()
            if name not in batched_names or (value is None and name != "run_dir")
        }
        groups.setdefault(storage.to_json(key), []).append(index)
    return list(groups.values())


def train_population(
    train: Callable[[C], Any], configs: Sequence[C], static_names: Collection[str] = ()
) -> Iterator[tuple[C, Exception | None]]:
    """Train `configs` in as few programs as possible. Yield each when it is done, with its error if it failed."""
    for indices in group_indices(type(configs[0]), [flatten_config(config) for config in configs], static_names):
        population = Population([configs[index] for index in indices])
        try:
            train(population.make_view() if len(indices) > 1 else population.configs[0])
        except NotBatchable as error:
            yield from train_population(train, population.configs, {*static_names, *error.args})
        except (UserError, OSError) as error:
            yield from (
                (config, population.errors.get(index, error)) for index, config in enumerate(population.configs)
            )
        else:
            yield from ((config, population.errors.get(index)) for index, config in enumerate(population.configs))
