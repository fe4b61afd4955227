import sys

import pytest

from crnet_jax import InputError, plugins
from crnet_jax.registry import Registry


@pytest.fixture
def registry():
    return Registry("widget", {"decoder": "json.decoder:JSONDecoder"})


def test_builtin_is_imported_only_on_first_use(tmp_path, monkeypatch):
    (tmp_path / "lazy_widget.py").write_text("class Widget: ...")
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry("widget", {"lazy": "lazy_widget:Widget"})
    assert registry.list_names() == ["lazy"]
    assert "lazy_widget" not in sys.modules
    assert registry.get_name(registry.get_class("lazy")) == "lazy"
    del sys.modules["lazy_widget"]


def test_register_rejects_name_in_use_but_allows_redefinition(registry):
    first = registry.register("mine")(type("First", (), {}))
    for name in ("decoder", "mine"):
        with pytest.raises(InputError, match=f"cannot register Second.*'{name}' is in use"):
            registry.register(name)(type("Second", (), {}))

    redefined = registry.register("mine")(type("First", (), {}))
    assert registry.get_class("mine") is redefined
    assert registry.get_name(first) == "mine"


def test_subclass_does_not_inherit_registration(registry):
    subclass = type("Subclass", (registry.get_class("decoder"),), {})
    with pytest.raises(InputError, match="widget class Subclass is not registered"):
        registry.get_name(subclass)


def test_unknown_name_error_names_class_and_remedy(registry):
    with pytest.raises(InputError, match=r"'other' \(class Other\).*are decoder.*--plugin"):
        registry.get_class("other", "Other")


def test_plugin_file_runs_once_until_edited(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(plugins, "_imported_files", {})
    (tmp_path / "plugin_sibling.py").write_text("OFFSET = 10")
    path = tmp_path / "json.py"  # must not shadow the standard library's module
    path.write_text("from plugin_sibling import OFFSET\nimport json\nX = OFFSET + json.loads('1')")
    module = plugins.load_plugin(path)
    assert module.X == 11
    assert plugins.load_plugin(path) is module

    path.write_text(path.read_text().replace("'1'", "'2'"))
    assert plugins.load_plugin(path).X == 12


@pytest.mark.parametrize("name", ["absent.py", "absent_module", "absent.module", "runs/absent"])
def test_missing_plugin_is_input_error(name):
    with pytest.raises(InputError, match=f"{name}: no such Python file or importable module"):
        plugins.load_plugin(name)
