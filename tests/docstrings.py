"""The public functions, classes and methods, and a way to run their docstrings' examples."""

import doctest
import inspect
import re

import numpy as np

import rwrl_data as rd
from rwrl_data import rwrl

# An example that matches needs that stack's packages, and runs in its folder of tests/stacks.
STACKS = {"reverb": r"rd\.serve\(", "interop": r"\.to_(torch|jax|device)\("}


def public_objects():
    """By name. Overrides without a docstring of their own are documented in their base class."""
    found = {}
    for module in (rd, rwrl):
        for name in module.__all__:
            if callable(item := getattr(module, name)):
                found[name] = item
    for name, item in list(found.items()):
        for base in item.__mro__ if inspect.isclass(item) else ():
            for attribute in vars(base) if base.__module__.startswith("rwrl_data") else ():
                member = getattr(item, attribute, None)
                is_ours = isinstance(member, property) or inspect.isroutine(member)
                if is_ours and not attribute.startswith("_"):
                    found[f"{name}.{attribute}"] = member
    return found


def examples(stack=None):
    """The distinct docstrings whose examples belong to this stack, by name."""
    names = {inspect.getdoc(item) or "": name for name, item in public_objects().items()}
    return {
        name: text
        for text, name in names.items()
        if ">>>" in text
        and stack == next((x for x, sign in STACKS.items() if re.search(sign, text)), None)
    }


def run_example(name, text):
    names = {"np": np, "rd": rd, "rwrl": rwrl}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    report = []
    result = doctest.DocTestRunner().run(test, out=report.append)
    assert result.attempted and not result.failed, "".join(report)
