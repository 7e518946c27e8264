"""The entry point of Bazel's py_test targets: pytest, with Bazel's folders, filter and report."""

import os
import sys

import pytest

_OPTIONS = {"TESTBRIDGE_TEST_ONLY": "-k", "XML_OUTPUT_FILE": "--junitxml"}


def main():
    scratch = os.environ["TEST_TMPDIR"]
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = f"{scratch}/hypothesis"
    arguments = ["-p", "no:cacheprovider", f"--basetemp={scratch}/pytest"]
    for variable, option in _OPTIONS.items():
        if value := os.environ.get(variable):
            arguments += [option, value]
    status = pytest.main(arguments + sys.argv[1:])
    # One --test_filter goes to many targets, and most have no test that matches.
    return 0 if status == pytest.ExitCode.NO_TESTS_COLLECTED and "-k" in arguments else status


if __name__ == "__main__":
    sys.exit(main())
