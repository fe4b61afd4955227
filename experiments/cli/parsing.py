"""Parses a command line with tyro.

A recipe's flags are known only once the plugins and the recipe are loaded. So a preliminary pass
finds those, a second pass parses the command's arguments, and the remaining flags are the recipe's.
"""

import contextlib
import inspect
import io
import itertools
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, make_dataclass, replace
from typing import Annotated, Any, ClassVar

import tyro

from crnet_jax.errors import escape_line
from crnet_jax.plugins import load_plugin
from experiments.api.recipe import Recipe
from experiments.api.recipe_loading import RECIPES, is_recipe_source, load_recipe
from experiments.cli.flag_types import Switch

_HELP_FLAGS = ("-h", "--help")
_VERBOSE_HELP_FLAGS = ("-H", "--help-verbose")

# `None` stands for an absent flag, so a command never reads it from the text "None".
_COMMAND_MARKERS = (tyro.conf.DisallowNone,)


@dataclass(frozen=True, kw_only=True)
class CommandArguments:
    """The arguments of every command. A subclass's docstring is the command's description."""

    implicit_values: ClassVar[Mapping[str, str]] = {}
    """The flags whose value is optional, each with the value that it then takes."""

    plugin: Annotated[
        tuple[str, ...], tyro.conf.UseAppendAction, tyro.conf.arg(metavar="FILE_OR_MODULE")
    ] = ()
    """Python code to import first, which registers custom classes."""
    json: Switch = False
    """Print one JSON object on stdout."""


@dataclass(frozen=True, kw_only=True)
class RecipeCommandArguments(CommandArguments):
    """The arguments of a command that also takes a recipe's fields as flags."""

    recipe_field: ClassVar[str] = "recipe"
    """The field that names the recipe, if the command has it."""
    default_recipe: ClassVar[str] = RECIPES[0]
    """The recipe that --help-verbose describes if the command line names none."""

    recipe_flags: tyro.conf.Suppress[tuple[str, ...]] = ()
    """The arguments that are not the command's, for `parse_recipe`."""


def parse_command[T: CommandArguments](
    arguments_type: type[T], tokens: Sequence[str], prog: str
) -> T:
    """Load the plugins that `tokens` name, and parse `tokens` into `arguments_type`.

    Args:
        arguments_type: the dataclass of the command's arguments.
        tokens: the command line after the command's name.
        prog: the command's name in the help and in errors.

    Raises:
        SystemExit: with status 0 after printing the help, or 2 after printing a usage error.
        InputError: if a plugin, or the recipe that the help describes, cannot be loaded.
    """
    tokens, help_flags = _normalize_tokens(tokens, arguments_type.implicit_values)
    flag_values, other_tokens = run_tyro(
        _create_preliminary_type(arguments_type),
        tokens,
        prog=prog,
        config=_COMMAND_MARKERS,
        return_unknown_args=True,
    )
    for plugin in flag_values.plugin:
        load_plugin(plugin)
    positional_names = _list_positional_fields(arguments_type)
    positionals, _ = _split_positionals(other_tokens, len(positional_names))
    if help_flags:
        values = vars(flag_values) | dict(zip(positional_names, positionals, strict=False))
        _print_help(arguments_type, values, prog, verbose=help_flags[0] in _VERBOSE_HELP_FLAGS)
    if not issubclass(arguments_type, RecipeCommandArguments):
        return run_tyro(arguments_type, tokens, prog=prog, config=_COMMAND_MARKERS)

    # tyro rejects an unknown flag that precedes a positional argument. So it gets a copy of the
    # positional arguments first, and returns the originals among the unknown tokens.
    if len(positionals) < len(positional_names):
        positionals = []  # tyro reports the missing one, and must not fill it with an original
    args, other_tokens = run_tyro(
        arguments_type,
        [*positionals, *tokens],
        prog=prog,
        config=_COMMAND_MARKERS,
        return_unknown_args=True,
    )
    _, recipe_flags = _split_positionals(other_tokens, len(positionals))
    return replace(args, recipe_flags=tuple(recipe_flags))


def run_tyro(target_type: type, tokens: Sequence[str], **options: Any) -> Any:
    """Return `tyro.cli(target_type, args=tokens, **options)`, with escaped error messages.

    tyro's errors quote the arguments, which may be file names with control characters.
    """
    escaped_tokens = [escape_line(token) for token in tokens]
    if escaped_tokens == list(tokens):
        return tyro.cli(target_type, args=tokens, **options)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            return tyro.cli(target_type, args=tokens, **options)
    except SystemExit as exit_request:
        if exit_request.code:
            tyro.cli(target_type, args=escaped_tokens, **options)  # prints the error
        raise


def _normalize_tokens(
    tokens: Sequence[str], implicit_values: Mapping[str, str]
) -> tuple[list[str], list[str]]:
    """Return `tokens` with the implicit values filled in and no help flags, and the help flags."""
    flag_count = tokens.index("--") if "--" in tokens else len(tokens)
    normalized, help_flags = [], []
    for token, next_token in itertools.pairwise([*tokens[:flag_count], "--"]):
        if token in _HELP_FLAGS + _VERBOSE_HELP_FLAGS:
            help_flags.append(token)
        elif token in implicit_values and next_token.startswith("-"):
            normalized.append(f"{token}={implicit_values[token]}")
        else:
            normalized.append(token)
    return [*normalized, *tokens[flag_count:]], help_flags


def _list_positional_fields(arguments_type: type) -> list[str]:
    annotations = typing.get_type_hints(arguments_type, include_extras=True)
    return [
        name
        for name, annotation in annotations.items()
        if tyro.conf.Positional in getattr(annotation, "__metadata__", ())
    ]


def _create_preliminary_type(arguments_type: type[CommandArguments]) -> type:
    """Return a dataclass with the flags of `arguments_type`, all optional, and no positionals."""
    positional_names = _list_positional_fields(arguments_type)
    recipe_field = getattr(arguments_type, "recipe_field", None)
    flag_fields: list[Any] = []
    for flag in fields(arguments_type):
        if flag.name in positional_names:
            continue
        if is_dataclass(getattr(flag.type, "__origin__", None)):  # a group of optional flags
            flag_fields.append((flag.name, flag.type))
        elif flag.default is MISSING or flag.name == recipe_field:
            flag_fields.append((flag.name, str | None, None))
        else:
            flag_fields.append((flag.name, flag.type, flag.default))
    return make_dataclass("PreliminaryArguments", flag_fields, kw_only=True)


def _split_positionals(tokens: Sequence[str], count: int) -> tuple[list[str], list[str]]:
    """Return the first `count` of the `tokens` that are not flags, and all the other tokens."""
    positionals: list[str] = []
    other_tokens = []
    for token in tokens:
        if len(positionals) < count and not token.startswith("-"):
            positionals.append(token)
        else:
            other_tokens.append(token)
    return positionals, other_tokens


def _print_help(
    arguments_type: type[CommandArguments], values: Mapping[str, Any], prog: str, verbose: bool
) -> None:
    """Print the help and exit. It has a recipe's flags if `values` names one, or if `verbose`."""
    description = inspect.getdoc(arguments_type)
    help_type: type = arguments_type
    recipe = _load_help_recipe(arguments_type, values, verbose)
    if recipe is not None:
        annotation = Annotated[type(recipe), tyro.conf.arg(name=""), tyro.conf.AvoidSubcommands]  # type: ignore[valid-type]
        help_type = make_dataclass(
            "HelpArguments",
            [("recipe_settings", annotation, field(default_factory=lambda: recipe))],
            bases=(arguments_type,),
            frozen=True,
            kw_only=True,
        )
    tyro.cli(
        help_type,
        args=["--help"],
        prog=prog,
        description=description,
        config=_COMMAND_MARKERS if recipe is None else (),  # a recipe's flags accept None
        compact_help=recipe is not None and not verbose,
    )


def _load_help_recipe(
    arguments_type: type[CommandArguments], values: Mapping[str, Any], verbose: bool
) -> Recipe | None:
    if not issubclass(arguments_type, RecipeCommandArguments):
        return None
    source = values.get(arguments_type.recipe_field)
    if source and is_recipe_source(source):
        recipe = load_recipe(source)
    elif verbose:
        recipe = load_recipe(arguments_type.default_recipe)
    else:
        return None
    # tyro cannot list two flags of one name. When parsing, the command's takes precedence.
    has_conflict = any(hasattr(recipe, flag.name) for flag in fields(arguments_type))
    return None if has_conflict else recipe
