"""No argument can crash the kernel. `make test-sanitized` runs these under AddressSanitizer."""

import contextlib
import copy
import threading

import numpy as np
import pytest

from rwrl_data.store import _kernel as compiled


def sound_calls():
    slab, pairs, rows = np.ones((9, 4), "f4"), np.ones((9, 2), "f4"), np.array([0, 3, 5])
    copies, output = np.array([[0, 0, 1, 3, 0, 0]]), (0, None, (2,), slab.dtype)
    rings = np.zeros(3, np.int64), np.arange(0, 9, 3), np.arange(3), np.arange(9), np.arange(9), 3
    return {
        "append": [(*rings, rows // 3), (slab,), rows, (np.ones((3, 2), "f4"),), copies],
        "append_queued": [
            *(x.copy() for x in rings[:5]),
            3,
            *(np.array([2, 0, 1]), np.uint8([0, 1, 2]), np.arange(3), np.arange(1, 4), rows > 0),
            (slab,),
            (np.ones((3, 2), "f4"), np.ones((3, 2), "f4")),
            np.array([[0, 0, 1, 3, 0, 0], [1, 0, 1, 3, 1, 0]]),
            1,
        ],
        "gather": [(slab,), (rows,), (output,), copies],
        "pack": [(slab,), (rows,), (np.ones((3, 2), "f4"),), copies],
        "equal": [(slab,), (rows,), (np.ones((3, 2), "f4"),), copies],
        "advance": [
            np.zeros(6, np.int64),
            np.arange(0, 18, 3),
            np.arange(6),
            np.arange(18),
            np.arange(18),
            3,
            rows,
        ],
        "tree_set": [np.ones(72), rows, np.ones(3), 0.5],
        "tree_find": [np.ones(72), np.array([0, 0.5, 0.99])],
        "tree_sums": [np.ones(72), rows, rows + 30, 0.5],
        "fold": [pairs, rows, np.array([1, 2, 3]), 0.5, np.roll(np.arange(9), -1), ((slab, 1, 3),)],
        "discounted_sums": [pairs, rows, np.array([1, 2, 3]), 0.5, 6],
        "locate": [np.array([2, 6]), np.array([0, 1]), 0, rows],
        "digitize": [np.ones((4, 3), "f4"), slab, np.ones((9, 4), "u1")],
        "affine": [slab, np.ones(4), np.ones(4)],
        "shift": [np.ones((9, 2, 3, 4, 3), "u1"), np.ones((3, 2), np.int64), rows[:, None].copy()],
        "draw": [np.random.PCG64(0), 5, 3],
    }


def spoilt(value, rng):
    """The value with one thing wrong: a number, a shape, a dtype, its memory or its type."""
    numbers = [-(2**63), -(2**31), -2, -1, 0, 1, 2, 4, 8, 9, 10, 2**31, 2**62, 2**63 - 1]
    number = numbers[rng.integers(len(numbers))]
    if isinstance(value, tuple) and value and rng.random() < 0.9:
        at = rng.integers(len(value))
        return (*value[:at], spoilt(value[at], rng), *value[at + 1 :])
    choices = [None, "text", b"bytes", (), (number,), number, 0.5, [0], np.dtype(object)]
    if isinstance(value, np.ndarray) and value.ndim and value.size and value.dtype.kind in "fiu":
        changed, frozen = value.copy(), value.copy()
        changed.flat[rng.integers(value.size)] = number if value.dtype == np.int64 else 0
        frozen.flags.writeable = False
        unaligned = np.frombuffer(bytes(1) + value.tobytes(), value.dtype, offset=1)
        dtypes = [object, "i1", "i4", "u8", "f2", "f8", "c8", ">i8", "S4"]
        choices += [changed] * 25 + [frozen, unaligned.reshape(value.shape), value.ravel()]
        choices += [value[:0], value[:1], value[..., :0], value[..., :1], value[::-1], value.T]
        choices += [value[None], value.flat[0], np.array(value.flat[0]), value.repeat(9, 0)]
        with np.errstate(all="ignore"):
            choices += [value.astype(dtype) for dtype in dtypes]
    return choices[rng.integers(len(choices))]


def holds_huge(value):
    if isinstance(value, tuple):
        return any(map(holds_huge, value))
    is_whole = (
        isinstance(value, int | np.integer | np.ndarray) and np.asarray(value).dtype.kind in "iu"
    )
    return is_whole and bool(np.any(value == np.int64(2**31)))


@pytest.mark.parametrize("name", sound_calls())
def test_no_argument_crashes_the_kernel(name):
    rng, refused, sound = np.random.default_rng(0), 0, tuple(sound_calls()[name])
    getattr(compiled, name)(*sound_calls()[name])
    for _ in range(4000):
        arguments = copy.deepcopy(sound)
        for _ in range(rng.integers(1, 3)):
            arguments = spoilt(arguments, rng) if isinstance(arguments, tuple) else ()
        if not isinstance(arguments, tuple) or holds_huge(arguments[2:3]):
            continue  # That would be a sound call for 16 GB of results.
        try:
            getattr(compiled, name)(*arguments)
        except (TypeError, ValueError, IndexError, OverflowError, MemoryError):
            refused += 1
    assert refused > 1000


@pytest.mark.parametrize("row", [9, -2, 2**62, -(2**63)])
def test_a_row_out_of_bounds_is_an_index_error(row):
    for name, at in [
        ("gather", 1),
        ("pack", 1),
        ("equal", 1),
        ("advance", 6),
        ("append_queued", 6),
        ("fold", 1),
        ("discounted_sums", 1),
        ("locate", 3),
    ]:
        arguments, rows = sound_calls()[name], np.array([0, 3, row])
        arguments[at] = (rows,) if isinstance(arguments[at], tuple) else rows
        with pytest.raises(IndexError):
            getattr(compiled, name)(*arguments)


def test_another_thread_may_spoil_the_rows_during_a_gather():
    slabs, _, outputs, copies = sound_calls()["gather"]
    rows, done, sound = np.zeros(200_000, np.int64), threading.Event(), 0

    def spoil():
        while not done.is_set():
            rows[-1], rows[-1] = 2**40, 0

    thread = threading.Thread(target=spoil)
    thread.start()
    try:
        for _ in range(50):
            with contextlib.suppress(IndexError):
                sound += (compiled.gather(slabs, (rows,), outputs, copies)[0] == 1).all()
    finally:
        done.set()
        thread.join()
    assert sound


def test_a_bit_generator_that_cannot_draw_is_refused():
    class Hollow(np.random.BitGenerator):
        pass

    with pytest.raises(ValueError, match="that draws"):
        compiled.draw(Hollow(0), 5, 1)
