"""The parsing of command lines: flags, recipe overrides, plugins, errors and the help."""

import importlib
import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from string import Template

import pytest

from crnet_jax.methods.topdown_heatmap.config import TopDownHeatmapLossConfig
from experiments.api import TopDownRecipe, load_recipe
from experiments.api.recipe_loading import RECIPES
from experiments.cli.arguments import parse_recipe
from experiments.cli.main import COMMANDS
from experiments.cli.parsing import parse_command
from tests.helpers.support import ROOT, run_crnet, run_python

# Prints every command's help, and then the slow modules that this has imported.
PRINT_ALL_HELP = """
import sys
from experiments.cli.main import COMMANDS, run

for command in [*COMMANDS, "train coco_w32", "train demo_clgs"]:
    assert run([*command.split(), "--help"]) == 0
print(sorted({"jax", "flax", "matplotlib"} & sys.modules.keys()))
"""


@dataclass(frozen=True)
class CustomLossConfig(TopDownHeatmapLossConfig):
    no_bias: bool = True
    margin: float | None = 0.5


def parse_tokens(tokens):
    word_count = 2 if tokens[0] == "data" else 1
    command = importlib.import_module(f"experiments.cli.{'_'.join(tokens[:word_count])}")
    return parse_command(command.Arguments, tokens[word_count:], "crnet")


def parse_line(line):
    return parse_tokens(shlex.split(line))


def list_documented_commands():
    """Return the arguments of each `crnet` command in a code block of the README or the docs."""
    commands = []
    for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]:
        code = "\n".join(path.read_text().split("```")[1::2]).replace("\\\n", " ")
        variables = dict(re.findall(r'^(\w+)="([^"]*)"', code, re.MULTILINE))
        for line in re.findall(rf"\bcrnet ((?:{'|'.join(COMMANDS)})\b.*)", code):
            command = Template(re.split(r" [>|&]", line)[0]).safe_substitute(variables)
            commands.append(shlex.split(command, comments=True))
    return commands


def test_documented_commands_parse(monkeypatch):
    monkeypatch.setattr("experiments.cli.parsing.load_plugin", lambda source: None)
    commands = [tokens for tokens in list_documented_commands() if "--help" not in tokens]
    assert len(commands) > 20
    for tokens in commands:
        print(tokens)  # identifies the command if the test fails
        args = parse_tokens(tokens)
        if flags := getattr(args, "recipe_flags", ()):
            name = getattr(args, args.recipe_field, args.default_recipe)
            if name in RECIPES:
                assert parse_recipe(name, flags).overridden_names
            else:
                assert name.endswith(".py")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--flip", {"flip": True}),
        ("--no-flip", {"flip": False}),
        ("--max-people 3", {"max_people": 3}),
        ("--max-instances=3", {"max_people": 3}),
        ("--threshold -0.5 --scales 0.5 1", {"threshold": -0.5, "scales": [0.5, 1]}),
        ("--detector None", {"detector": "None"}),
    ],
)
def test_only_explicit_inference_flags_are_passed_to_load(flags, expected):
    args = parse_line(f"predict {flags} --out out model a.jpg b.jpg")
    assert args.inference.to_keywords() == expected
    assert (args.model, args.inputs, args.draw) == ("model", ["a.jpg", "b.jpg"], True)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("model --data data", None),
        ("model --data data --report", Path("report.html")),
        ("model --report --data data", Path("report.html")),
        ("--report page.html model --data data", Path("page.html")),
        ("--report=page.html model --data data", Path("page.html")),
    ],
)
def test_report_value_is_optional(arguments, expected):
    args = parse_line(f"eval {arguments}")
    assert (args.model, args.report) == ("model", expected)


def test_data_flag_takes_several_values_and_repeats():
    args = parse_line("train demo --data a b --data c")
    assert args.dataset.to_keywords()["data"] == ["a", "b", "c"]


def test_flags_may_precede_recipe():
    args = parse_line("train --remat --workdir demo --steps=4 demo --workers 4 --seed 4 --data a")
    assert (args.recipe, args.workdir, args.workers) == ("demo", "demo", 4)
    assert args.recipe_flags == ("--remat", "--steps=4", "--seed", "4")


def test_double_dash_ends_flags():
    assert parse_line("data check -- --help").data == "--help"


@pytest.mark.parametrize(
    ("line", "fragments"),
    [
        ("fit", ["no command 'fit'"]),
        ("train demo", ["--data is required"]),
        ("train demo --data", ["at least one DATA"]),
        ("train demo --data a --work b", ["Unrecognized", "--work"]),
        ("train demo --data a --steps 0", ["steps must be"]),
        ("import coco_w32 --out a", ["Missing", "CHECKPOINT"]),
        ("predict model --out a", ["at least one INPUT"]),
        ("eval model --data a --spl val", ["Unrecognized", "--spl"]),
        ("eval model --data a --max-people 0", ["--max-people", "integer"]),
        ("eval model --data a --out gs://a/b", ["must be a local path"]),
        ("export model --out a --image-size 64", ["1280x720"]),
        ("ablate speed", ["invalid choice", "speed"]),
    ],
)
def test_usage_error_has_status_2(line, fragments):
    result = run_crnet(*line.split())
    result.assert_fails_with(*fragments)
    assert result.status == 2


@pytest.mark.parametrize(
    "arguments", [("score", "--annotations=a", "--predictions=b"), ("info", "demo"), ("ablate",)]
)
def test_usage_error_escapes_control_characters(arguments):
    result = run_crnet(*arguments, "a\x1b[2J\nb")
    result.assert_fails_with(r"a\x1b[2J\nb")
    assert result.status == 2
    assert "\x1b" not in result.stderr


def test_control_characters_in_valid_arguments_are_preserved():
    assert parse_tokens(["data", "check", "a\nb"]).data == "a\nb"


def test_flag_equal_to_recipe_value_is_override():
    flags = ["--steps=1500", "--network.width", "8", "--network.no-refined", "--decoder.flip"]
    overrides = {"steps": 1500, "network.width": 8, "network.refined": False, "decoder.flip": True}
    recipe = parse_recipe("demo", flags)
    assert recipe == load_recipe("demo", overrides)
    assert recipe.overridden_names == overrides.keys()


@pytest.mark.parametrize(
    ("flags", "name", "value"),
    [
        ("--loss.no-bias", "loss.no_bias", True),
        ("--loss.no-no-bias", "loss.no_bias", False),
        ("--loss.margin None", "loss.margin", None),
        ("--batch_size None", "batch_size", None),
    ],
)
def test_flags_override_fields_of_config_subclass(monkeypatch, flags, name, value):
    custom_recipe = TopDownRecipe(loss=CustomLossConfig())
    monkeypatch.setattr("experiments.cli.arguments.load_recipe", lambda name: custom_recipe)
    recipe = parse_recipe("custom", flags.split())
    assert recipe.overridden_names == {name}
    assert recipe.get_setting(name) is value
    assert type(recipe.loss) is CustomLossConfig


@pytest.mark.parametrize("command", COMMANDS)
def test_plugins_are_loaded_before_help(tmp_path, command):
    arguments = []
    for name in ("first", "second"):
        path = tmp_path / f"{name}.py"
        path.write_text(f"print('{name}')")
        arguments += ["--plugin", path]
    result = run_crnet(*command.split(), "--help", *arguments)
    assert result.status == 0
    assert result.stdout.startswith(f"first\nsecond\nusage: crnet {command} ")


def test_plugin_is_loaded_before_recipe_and_takes_one_value(tmp_path):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text("print('plugin')")
    recipe_path = tmp_path / "recipe.py"
    recipe_path.write_text(
        "from experiments.api import TopDownRecipe\n"
        "print('recipe')\n"
        "RECIPE = TopDownRecipe(epochs=123)"
    )
    result = run_crnet("train", "--plugin", plugin_path, recipe_path, "--help")
    assert result.stdout.startswith("plugin\nrecipe\nusage: crnet train")
    assert "--epochs INT (default: 123)" in result.stdout
    assert parse_line(f"predict --plugin {plugin_path} model a.jpg --out b").model == "model"
    run_crnet("info", "demo", "--plugin", "absent.py").assert_fails_with("absent.py: no such")


def test_train_help_has_one_usage_block_at_each_verbosity(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    command_help = run_crnet("train", "--help").stdout
    recipe_help = run_crnet("train", "coco_w32", "--help").stdout
    verbose_help = run_crnet("train", "coco_w32", "--help-verbose").stdout
    for text in command_help, recipe_help, verbose_help:
        assert text.count("usage:") == 1
        assert "--workdir" in text
    assert command_help.count("\n") < 80
    assert recipe_help.count("\n") < 150
    assert "--network.width INT (default: 32)" in recipe_help
    assert "Recompute activations" in verbose_help


def test_top_level_help_imports_no_slow_module():
    result = run_python("-X", "importtime", "-m", "experiments", "--help")
    assert result.status == 0
    assert result.stdout.startswith("usage: crnet COMMAND")
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "experiments.cli.main" in modules
    assert not modules & {"jax", "numpy", "rich", "tyro"}


def test_command_help_does_not_import_jax():
    result = run_python("-c", PRINT_ALL_HELP)
    assert result.status == 0, result.stderr
    assert result.stdout.splitlines()[-1] == "[]"
    for command in COMMANDS:
        assert f"usage: crnet {command} " in result.stdout


def test_recipe_module_help_shows_its_defaults():
    result = run_python("-m", "experiments.coco_w48", "--help")
    assert result.status == 0
    assert "--network.width INT (default: 48)" in result.stdout
    assert "--input-size INT (default: 640)" in result.stdout
