"""How the package's files depend on each other. import-linter checks the order of its folders."""

import ast
import graphlib
from pathlib import Path

import rwrl_data as rd

PACKAGE = Path(rd.__file__).parent


def test_no_files_import_each_other_in_a_circle():
    files = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path
        for path in PACKAGE.rglob("*.py")
    }
    imports = {
        module: {
            name
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
            if name in files
        }
        for module, path in files.items()
    }
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(files) > 50
