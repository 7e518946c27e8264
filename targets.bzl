"""Macros for this repository's own BUILD file. The public rule is in defs.bzl."""

# An editable install leaves its own kernel among the sources.
NO_DATA = ["**/*.py", "**/*.so", "**/__pycache__/**"]

def check_repository_name():
    """Refuses the one name under which the package can't be imported."""
    if native.repository_name() == "@rwrl_data":
        fail(
            "A repository named 'rwrl_data' hides the Python package of that name. " +
            "Name it 'rwrl_data_repo' in your WORKSPACE.",
        )

def layer(name, also = [], data = [], deps = []):
    """A py_library of the folder rwrl_data/NAME and those in `also`, with their data files."""
    folders = ["rwrl_data/" + folder for folder in [name] + also]
    native.py_library(
        name = name,
        srcs = native.glob([folder + "/**/*.py" for folder in folders], allow_empty = True),
        data = data + native.glob(
            [folder + "/**" for folder in folders],
            exclude = NO_DATA,
            allow_empty = True,
        ),
        imports = ["."],
        deps = deps,
    )

def pytest_targets(srcs, deps):
    """A py_test NAME_test for each folder tests/NAME, and test_NAME for each tests/test_NAME.py."""
    groups = {}
    for path in srcs:
        entry = path.split("/")[1]
        name = entry.removesuffix(".py") if entry.endswith(".py") else entry + "_test"
        groups.setdefault(name, []).append(path)
    for name, files in groups.items():
        native.py_test(
            name = name,
            timeout = "long",
            srcs = files + ["tests/bazel_main.py"],
            args = files,
            legacy_create_init = False,
            main = "tests/bazel_main.py",
            deps = deps,
        )
