"""The import rules of docs/architecture.md, including imports inside functions."""

import ast
import graphlib

from tests.helpers.support import ROOT

PACKAGES = ["crnet_jax", "input_pipeline", "experiments"]


def read_import_graph():
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for package in PACKAGES
        for path in (ROOT / package).rglob("*.py")
    }
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    return {module: imports & paths.keys() for module, imports in graph.items()}


def test_packages_import_only_lower_layers():
    def get_layer(module):
        return PACKAGES.index(module.partition(".")[0])

    for module, imports in read_import_graph().items():
        assert [name for name in imports if get_layer(name) > get_layer(module)] == [], module


def test_modules_have_no_import_cycle():
    graph = read_import_graph()
    assert "crnet_jax.backbones.hrnet_module" in graph["crnet_jax.backbones.hrnet"]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(graph)
