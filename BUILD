load(":targets.bzl", "NO_DATA", "check_repository_name", "layer", "pytest_targets")

package(default_visibility = ["//visibility:public"])

licenses(["notice"])

exports_files([
    "LICENSE",
    "rwrl_data/__main__.py",
])

check_repository_name()

# The layers. They leave out rwrl_data/__init__.py, which imports from most of them.

layer("support")

# With the compiler and NumPy of the python3 on PATH. Without a compiler, the twins are used.
genrule(
    name = "kernel",
    srcs = ["rwrl_data/store/_kernel.c"],
    outs = ["rwrl_data/store/_kernel.so"],
    cmd = "python3 $(location build_kernel.py) $< $@",
    tools = ["build_kernel.py"],
)

layer("files", deps = [":support"])

layer("store", data = [":kernel"], deps = [":files"])

layer("core", deps = [":store"])

# `rwrl_data.formats.dataset` forwards to `datasets`, so one target holds both folders.
layer("formats", also = ["datasets"], deps = [":core"])

alias(name = "datasets", actual = ":formats")

layer("transforms", deps = [":formats"])

layer("views", deps = [":transforms"])

layer("environments", deps = [":core"])

layer("loading", deps = [":core", ":formats", ":views"])

layer("replay", deps = [":core", ":formats", ":views"])

layer("pipelines", deps = [":core", ":formats", ":loading", ":views"])

BELOW_WORKFLOWS = [
    ":core",
    ":environments",
    ":formats",
    ":loading",
    ":pipelines",
    ":replay",
    ":views",
]

layer("workflows", deps = BELOW_WORKFLOWS)

py_library(
    name = "rwrl",
    srcs = ["rwrl_data/rwrl.py"],
    imports = ["."],
    deps = BELOW_WORKFLOWS + [":workflows"],
)

layer("cli", deps = BELOW_WORKFLOWS + [":rwrl", ":workflows"])

# The whole package, for `import rwrl_data as rd`.
py_library(
    name = "rwrl_data",
    srcs = glob(["rwrl_data/**/*.py"]),
    data = [":kernel"] + glob(
        ["rwrl_data/**"],
        exclude = NO_DATA,
    ),
    imports = ["."],
)

py_binary(
    name = "rwrl-data",
    srcs = ["rwrl_data/__main__.py"],
    main = "rwrl_data/__main__.py",
    deps = [":rwrl_data"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(
        ["benchmarks/**/*.py", "tests/**/*.py"],
        exclude = ["tests/**/test_*.py", "tests/stacks/**"],
    ),
    data = ["pyproject.toml"] + glob(
        ["*.md", "colab/**", "docs/**", "examples/**", "tests/**"],
        exclude = ["tests/**/*.py", "tests/stacks/**", "**/__pycache__/**"],
    ),
    visibility = ["//visibility:private"],
    deps = [":rwrl_data"],
)

# tests/stacks needs other versions of Python and TensorFlow.
pytest_targets(
    srcs = glob(["tests/**/test_*.py"], exclude = ["tests/stacks/**"]),
    deps = [":test_support"],
)
