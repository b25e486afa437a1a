"""`RunConfig`, the base class of every `Config`, and the handling of presets and valid ranges."""

import dataclasses
import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import tyro

from edge_of_reach.envs import d4rl
from edge_of_reach.errors import UserError
from edge_of_reach.ranges import EpisodeCount, NonNegativeFloat, PositiveInt, Range, Seed

T = TypeVar("T")
Preset = dict[str, Any]  # config values by name, and optionally a "note" to print at the start
Precision = Literal["float32", "tensorfloat32", "bfloat16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """The flags of every run."""

    env: str = "point2d"  # point2d, a D4RL name (walker2d-medium-expert), a Minari or Gymnasium id, or none.
    seed: Seed = 0  # First seed.
    num_seeds: PositiveInt = 1  # Number of seeds to train in parallel.
    epochs: PositiveInt = 1000  # Number of epochs. A larger value extends a finished run.
    updates_per_epoch: PositiveInt = 1000  # Gradient steps per epoch.
    eval_episodes: EpisodeCount = 10  # Episodes per evaluation.
    eval_every: PositiveInt = 1  # Epochs between evaluations. The last epoch is always evaluated.
    diagnostics: bool = False  # Log the dot product, cosine, norm and rank of the critics' features.
    precision: Precision = "tensorfloat32"  # Matmul precision on an accelerator. A CPU always uses float32.
    run_dir: str | None = None  # Run directory. By default, a descriptive name under runs/.
    checkpoint_seconds: NonNegativeFloat = 300.0  # Seconds between checkpoints.
    allow_code_change: bool = False  # Resume a run although its code has changed, and record both versions.
    wandb: bool = False  # Also log to Weights & Biases.
    tensorboard: bool = False  # Also write TensorBoard event files. Needs the tensorboard extra.

    # The values that selected the preset. `dataclasses.replace` copies them, which exposes a stale preset.
    preset_key: tyro.conf.Suppress[Any] = dataclasses.field(default=None, repr=False, compare=False)

    preset_fields: ClassVar[tuple[str, ...]] = ("env",)  # the fields that select the preset
    explicit_names: ClassVar[frozenset[str]] = frozenset()  # per instance: the fields that the caller set
    population: ClassVar[Any] = None  # the `Population`, if this is a view of one
    note: ClassVar[str | None] = None  # per instance: the preset's note


def with_presets(
    get_preset: Callable[..., Preset], canonicalize_env: Callable[[str], str] = d4rl.canonicalize_name
) -> Callable[[type[T]], type[T]]:
    """Make `Config(env=…)` fill the omitted fields from `get_preset(env)`, and validate the result.

    Any further parameter of `get_preset` is the boolean field of that name. A nested config may be given as a
    dict, which overrides only the fields that it names.
    """

    def decorate(cls: Any) -> Any:
        dataclass_init, cls.preset_fields = cls.__init__, tuple(inspect.signature(get_preset).parameters)

        @functools.wraps(dataclass_init)
        def init(self: Any, **given: Any) -> None:
            env = canonicalize_env(given.get("env", cls.env))
            preset = get_preset(env, *(given.get(name, False) for name in cls.preset_fields[1:]))
            values, explicit_names = preset | given | {"env": env}, set(given)
            preset_key = tuple(values.get(name, False) for name in cls.preset_fields)
            if given.get("preset_key") not in (None, preset_key):
                raise UserError(
                    f"Replacing {' or '.join(cls.preset_fields)} would keep the preset of {given['preset_key'][0]}. "
                    f"Create a new config instead: Config(env={env!r}, …)."
                )
            for name, value in given.items():
                default = preset.get(name, getattr(cls, name, None))
                if isinstance(value, Mapping) and dataclasses.is_dataclass(default):
                    values[name] = dataclasses.replace(default, **value)  # type: ignore[type-var]
                    explicit_names ^= {name, *(f"{name}.{inner_name}" for inner_name in value)}
            object.__setattr__(self, "note", values.pop("note", None))
            object.__setattr__(self, "explicit_names", frozenset(explicit_names))
            dataclass_init(self, **values | {"preset_key": preset_key})
            validate_fields(self)

        cls.__init__ = init
        return cls

    return decorate


def to_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


get_annotations: Callable[[Any], dict[str, Any]] = functools.cache(
    functools.partial(typing.get_type_hints, include_extras=True)
)


def _validate_value(flag: str, value: Any, annotation: Any) -> None:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal and value not in arguments:
        raise UserError(f"{flag} must be one of {', '.join(map(str, arguments))}, not {value!r}.")
    if origin in (typing.Union, types.UnionType) and arguments[1:] == (type(None),) and value is not None:
        _validate_value(flag, value, arguments[0])
    elif origin is tuple:
        for item, item_annotation in zip(
            value, arguments[:1] * len(value) if ... in arguments else arguments, strict=False
        ):
            _validate_value(flag, item, item_annotation)
    elif origin is Annotated:
        number_type, description = (
            (numbers.Integral, "an integer") if arguments[0] is int else (numbers.Real, "a number")
        )
        for valid_range in arguments[1:]:
            if isinstance(valid_range, Range) and not (isinstance(value, number_type) and float(value) in valid_range):
                raise UserError(f"{flag} must be {description} that is {valid_range}, not {value!r}.")


def validate_fields(config: Any, prefix: str = "") -> None:
    """Check each field of a dataclass against the `Range` or `Literal` in its annotation."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if dataclasses.is_dataclass(value):
            validate_fields(value, f"{prefix}{field.name}.")
        else:
            _validate_value(to_flag(prefix + field.name), value, get_annotations(type(config))[field.name])


def _flatten_value(name: str, value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {f"{name}.{inner_name}": inner for inner_name, inner in flatten_config(value).items()}
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    return {} if name == "preset_key" else {name: list(value) if isinstance(value, tuple) else value}


def flatten_config(config: Any) -> dict[str, Any]:
    """A config's values as config.json stores them, under names such as `eta` and `model.max_epochs`."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(config):
        if field.name != "point2d" or config.env == "point2d":
            values |= _flatten_value(field.name, getattr(config, field.name))
    return values


def get_field_defaults(cls: type) -> dict[str, Any]:
    """The flattened defaults before any preset. A stored config that lacks a field ran with its default."""
    defaults: dict[str, Any] = {}
    for field in dataclasses.fields(cls):
        if field.default is not dataclasses.MISSING:
            defaults |= _flatten_value(field.name, field.default)
    return defaults


def replace_values(config: Any, values: Mapping[str, Any], prefix: str = "") -> Any:
    """A copy of `config` with the flattened `values`."""
    changes = {}
    for field in dataclasses.fields(config):
        name, current = prefix + field.name, getattr(config, field.name)
        if dataclasses.is_dataclass(current):
            changes[field.name] = replace_values(current, values, f"{name}.")
        elif name in values:
            changes[field.name] = tuple(values[name]) if isinstance(current, tuple) else values[name]
    return dataclasses.replace(config, **changes)


def restore_config(cls: Any, stored_values: Mapping[str, Any]) -> Any:
    """The config whose flattened values a run stored."""
    values = get_field_defaults(cls) | dict(stored_values)
    return replace_values(cls(**{name: values[name] for name in cls.preset_fields}), values)
