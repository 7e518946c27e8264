"""Ctrl-C at every line of a call."""

import functools
import itertools
import linecache
import os
import signal
import sys

import rwrl_data as rd

PACKAGE = os.path.dirname(rd.__file__)


def interrupt_each_line(prepare, call, check, repeats=2, twice=False):
    """Runs `call(prepare())` once for each line of ours that it executes, with a real SIGINT there.

    After each run, `check` gets what `prepare` gave, and what the call returned or else None. A
    line within a loop is tried the first `repeats` times. With `twice`, every later line gets a
    SIGINT too. Returns the number of interrupted runs.
    """
    lines = _traced(call, prepare(), lambda _: False)[0]
    counts = {line: itertools.count() for line in lines}
    targets = [number for number, line in enumerate(lines) if next(counts[line]) < repeats]
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for target in targets:
            subject = prepare()
            is_due = target.__le__ if twice else target.__eq__
            seen, result, was_raised = _traced(call, subject, is_due)
            assert was_raised or len(seen) <= target, f"Ctrl-C at {seen[target]} was swallowed."
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            try:
                check(subject, result)
            except Exception as error:
                raise AssertionError(f"After Ctrl-C at {lines[target]}: {error!r}") from error
    finally:
        signal.signal(signal.SIGINT, before)
    return len(targets)


def _traced(call, subject, is_due):
    seen = []

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        # Python itself never delivers a signal between a block and the exit of its `with`.
        if event == "line" and not _leaves_block(frame.f_code, frame.f_lineno, frame.f_lasti):
            seen.append((frame.f_code.co_filename, frame.f_lineno))
            if is_due(len(seen) - 1):
                signal.raise_signal(signal.SIGINT)
        return trace

    lost = []  # Python drops an error in a finalizer.
    hook, sys.unraisablehook = sys.unraisablehook, lambda x: lost.append(x.exc_type)
    sys.settrace(trace)
    try:
        return seen, call(subject), KeyboardInterrupt in lost
    except KeyboardInterrupt:
        return seen, None, True
    finally:
        sys.settrace(None)
        sys.unraisablehook = hook


@functools.cache
def _leaves_block(code, line, offset):
    is_with = linecache.getline(code.co_filename, line).lstrip().startswith("with ")
    return is_with and offset > min(start for start, _, number in code.co_lines() if number == line)
