"""The compiled loops and their twins against plain Python."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwrl_data.store import kernel
from rwrl_data.store.backend import Queues, Rings, Runs
from rwrl_data.store.gather import Gather, Output
from rwrl_data.store.layout import Column
from rwrl_data.store.sum_tree import KernelSumTree, SumTree
from tests.support import DTYPES, assert_same, backends, random_values, run_python

SEEDS = st.integers(0, 10**6)
each_backend = pytest.mark.parametrize("backend", backends().values(), ids=backends())


def test_the_kernel_is_built_unless_it_is_turned_off():
    assert bool(kernel.compiled) == (os.environ.get("RWRL_DATA_KERNEL") != "0"), kernel.IN_USE


@pytest.mark.parametrize(
    ("preparation", "words"),
    [
        ("os.environ['RWRL_DATA_KERNEL'] = '0'", "RWRL_DATA_KERNEL=0"),
        ("sys.modules[name] = None", "not built"),
        ("sys.modules[name] = types.SimpleNamespace(INTERFACE=0)", "another version"),
    ],
)
def test_the_version_says_why_the_twins_are_in_use(preparation, words):
    code = f"""
import os, sys, types
os.environ.update(RWRL_DATA_KERNEL="1", COLUMNS="500")
name = "rwrl_data.store._kernel"
{preparation}
from rwrl_data.cli.main import main
main(["--version"])
"""
    assert "NumPy twins" in (version := run_python(code)) and words in version


@each_backend
@given(seed=SEEDS)
def test_gather_copies_the_columns_of_each_row(backend, seed):
    rng = np.random.default_rng(seed)
    widths = rng.choice([1, 2, 3, 5, 17, 40, 700], 3)
    slabs = tuple(random_values(rng, rng.choice([*DTYPES, "text"]), (50, w)) for w in widths)
    size = rng.choice([0, 1, 7, 100])
    rows = (rng.integers(50, size=size), rng.integers(50, size=(size, 3)))
    masks = [None, rng.random((size, 3)) < 0.7]
    outputs, expected = [], []
    for number, slab in enumerate(slabs):
        cut = int(rng.integers(widths[number] + 1))
        for start, stop in ((0, cut), (cut, int(widths[number]))):
            at, dtype = int(rng.integers(2)), slab.dtype
            dtype = np.dtype(np.float32) if dtype.kind != "O" and rng.random() < 0.3 else dtype
            outputs.append(Output(at, (Column(number, start, stop),), (stop - start,), dtype))
            values = np.full((*rows[at].shape, stop - start), "" if dtype.hasobject else 0, dtype)
            for place in np.ndindex(rows[at].shape):
                if masks[at] is None or masks[at][place]:
                    values[place] = slab[rows[at][place], start:stop]
            expected.append(values)
    found = backend.gather(Gather(outputs, [x.dtype for x in slabs]), slabs, rows, masks)
    assert_same(found, expected)
    assert all(x.flags.c_contiguous and x.flags.writeable for x in found)


@each_backend
@given(seed=SEEDS)
def test_pack_writes_the_first_rows_and_nothing_else(backend, seed):
    rng = np.random.default_rng(seed)
    slab, rows = np.zeros((400, 150), np.int32), rng.permutation(400)[:300]
    columns = [Column(0, 0, 1), Column(0, 2, 9), Column(0, 9, 149)]
    outputs = [Output(0, (x,), (x.stop - x.start,), slab.dtype) for x in columns]
    arrays = [rng.integers(99, size=(rng.choice([1, 299, 300]), 2 * x.shape[0])) for x in outputs]
    arrays = [x[:, ::2] if seed % 2 else x[:, ::2].astype(np.int32) for x in arrays]
    expected = slab.copy()
    for (_, start, stop), array in zip(columns, arrays, strict=True):
        for row, values in zip(rows, array, strict=False):
            expected[row, start:stop] = values
    backend.pack(Gather(outputs, [slab.dtype]), (slab,), (rows,), arrays)
    assert_same(slab, expected)


@each_backend
@given(seed=SEEDS, wraps=st.booleans())
def test_fold_follows_its_equation(backend, seed, wraps):
    rng = np.random.default_rng(seed)
    slab = rng.random((60, 2), np.float32)
    rows, steps = rng.integers(60 if wraps else 50, size=40), rng.integers(1, 11, size=40)
    expected = []
    for row, count in zip(rows, steps, strict=True):
        r, d = slab[(row + np.arange(count)) % 60].astype(float).T
        reward = sum(0.9**k * d[:k].prod() * r[k] for k in range(count))
        expected.append((reward, 0.9 ** (count - 1) * d.prod()))
    successors = np.roll(np.arange(60), -1) if wraps else None
    found = backend.fold(slab, rows, steps, 0.9, successors)
    assert_same(found, tuple(np.float32(expected).T), 1e-6)
    for dtype in "?bBhHiIlLefd":
        other = rng.integers(100, size=(60, 4)).astype(dtype)
        *_, sums = backend.fold(slab, rows, steps, 0.9, successors, ((other, 1, 3),))
        for column in (1, 2):
            pairs = np.c_[other[:, column], slab[:, 1]].astype(np.float32)
            assert_same(sums[:, column - 1], backend.fold(pairs, rows, steps, 0.9, successors)[0])


@each_backend
@pytest.mark.parametrize("gamma", [0, 0.5, 0.999, 1])
def test_discounted_sums_keep_a_nan_in_its_run(backend, gamma):
    rng, lengths = np.random.default_rng(0), np.array([1, 2, 3, 4, 5, 31, 64, 65, 900, 7])
    firsts, slab = np.cumsum(lengths + 1) - lengths, rng.normal(size=(1100, 2)).astype(np.float32)
    slab[firsts[6] + 30, 0] = np.nan
    expected = []
    for first, length in zip(firsts, lengths, strict=True):
        total, sums = 0.0, []
        for reward in slab[first : first + length, 0][::-1].tolist():
            sums.append(total := reward + (gamma * total if gamma else 0))
        expected.append(sums[::-1])
    sums = backend.discounted_sums((slab, 0, 1), firsts, lengths, gamma)[:, 0]
    assert_same(sums, np.float32(np.concatenate(expected)), 1e-6)
    totals = backend.discounted_totals(slab, firsts, lengths, gamma)
    np.testing.assert_allclose(totals, [run[0] for run in expected], atol=1e-10)


@each_backend
@given(counts=st.lists(st.integers(0, 4), min_size=1, max_size=300), repeats=st.booleans())
def test_locate_finds_each_numbers_run(backend, counts, repeats):
    counts = np.array([counts[0]] * len(counts) if repeats else counts)
    firsts = 100 * np.arange(len(counts))
    runs, shifted = backend.locate(Runs.of(backend, counts, firsts), np.arange(counts.sum()))
    assert runs.tolist() == [run for run, count in enumerate(counts) for _ in range(count)]
    assert shifted.tolist() == [100 * run + n for run, x in enumerate(counts) for n in range(x)]


@each_backend
@given(seed=SEEDS, size=st.sampled_from([0, 1, 2, 9, 99]), rows=st.sampled_from([0, 3, 5000]))
def test_digitize_counts_the_bounds_that_a_value_reaches(backend, seed, size, rows):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    pool = np.array([-np.inf, -3e38, -1, 0, 1e-40, 0.5, 1, 3e38, np.inf, *rng.normal(size=99) ** 3])
    bounds = np.sort(rng.choice(pool[seed % 3 * 4 :], (4, size)).astype(dtype))
    values, out = rng.choice(pool, (rows, 4)).astype(dtype), np.empty((rows, 4), np.uint8)
    backend.digitize(bounds, values, out)
    assert (out == (values[:, :, None] >= bounds).sum(-1)).all()


@each_backend
def test_draws_are_those_of_the_generators_floats(backend):
    ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
    assert backend.draw(ours, 1000, 50).tolist() == [int(x * 1000) for x in theirs.random(50)]
    assert ours.random() == theirs.random()


@each_backend
@given(seed=SEEDS)
def test_shift_takes_the_nearest_pixel(backend, seed):
    rng = np.random.default_rng(seed)
    images = random_values(rng, rng.choice(DTYPES), (4, 2, *rng.integers(1, 6, size=3)))
    rows, offsets = rng.integers(-1, 4, size=(3, 2)), rng.integers(-6, 7, size=(3, 2))
    expected = np.zeros((3, 2, *images.shape[1:]), images.dtype)
    for b, m, plane, y, x in np.ndindex(expected.shape[:-1]):
        y0, x0 = np.clip(offsets[b] + (y, x), 0, np.array(images.shape[2:4]) - 1)
        expected[b, m, plane, y, x] = images[rows[b, m], plane, y0, x0] if rows[b, m] >= 0 else 0
    assert_same(backend.shift(images, offsets, rows), expected.reshape(3, 4, *images.shape[2:]))


@each_backend
@pytest.mark.parametrize("shape", [(), (3,), (2, 200)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8"])
def test_affine_is_computed_in_double_precision(backend, shape, dtype):
    rng = np.random.default_rng(0)
    values, shift, factor = random_values(rng, dtype, (3001, *shape)), *rng.normal(size=(2, *shape))
    found = backend.affine(values, np.array(shift), np.array(factor))
    assert_same(found, ((values.astype(float) - shift) * factor).astype(np.float32))


TREES = [SumTree, *([KernelSumTree] if kernel.compiled else [])]


@pytest.mark.parametrize("kind", TREES)
@given(seed=SEEDS)
def test_a_tree_finds_by_weight_and_sums_any_range(kind, seed):
    rng = np.random.default_rng(seed)
    size, gamma = rng.choice([1, 8, 9, 64, 600]), rng.choice([0.5, 0.99, 1])
    plain, discounted, values = kind(size), kind(size, gamma), np.zeros(size)
    for count in (1, 300, 5):
        tips, given = rng.integers(size, size=count), rng.integers(3, size=count) * 1.0
        for tree in (plain, discounted):
            tree.set(tips, given)
        for tip, value in zip(tips, given, strict=True):
            values[tip] = value
    if values.any():
        fractions = np.append(rng.random(300), [0, 1])
        expected = values.cumsum().searchsorted(fractions * values.sum(), side="right")
        expected[-1] = np.flatnonzero(values)[-1]
        assert_same(plain.find(fractions), (expected, values[expected]))
    starts, stops = np.sort(rng.integers(size + 1, size=(2, 30)), axis=0)
    sums = [values[a:b] @ gamma ** np.arange(b - a) for a, b in zip(starts, stops, strict=True)]
    np.testing.assert_allclose(discounted.sums(starts, stops), sums, rtol=1e-12)


@each_backend
def test_rings_advance_and_rows_compare(backend):
    counts, heads = np.array([0, 5, 2]), np.array([0, 5, 8])
    rings = Rings(counts, heads, np.array([7, 8, 9]), *np.zeros((2, 9), np.int64), 3)
    assert backend.advance(rings, np.array([0, 2])).tolist() == [1, 6]
    assert (rings.row_tags[[0, 8]].tolist(), rings.successors[[0, 8]].tolist()) == ([7, 9], [1, 6])
    assert (counts.tolist(), heads.tolist()) == ([1, 5, 3], [1, 5, 6])
    slab, rows = np.arange(12.0).reshape(4, 3), np.array([3, 0])
    copies = Gather([Output(0, (Column(0, 1, 3),), (2,), slab.dtype)], [slab.dtype])
    assert backend.equal(copies, (slab,), (rows,), [slab[rows][:, 1:]])
    assert not backend.equal(copies, (slab,), (rows,), [np.array([[10.0, 11], [1, 3]])])


@each_backend
@given(seed=SEEDS, size=st.sampled_from([2, 7, 99]), width=st.sampled_from([1, 3, 200]))
def test_queued_items_are_appended_until_one_pauses_or_is_broken(backend, seed, size, width):
    rng, bounds = np.random.default_rng(seed), np.array([0, 70, 70, 90])
    order, roles = rng.permutation(90), rng.choice(np.uint8([0] * 60 + [1, 2]), 90)
    starts, ends = np.zeros((2, 90, width), np.float32)
    ends[order] = np.arange(1, 91)[:, None]
    starts[order] = ends[order] - 1
    starts[rng.random(90) < 0.01, -1] = -1
    slab, heads = np.zeros((3 * size, width), np.float32), np.arange(3) * size + 1
    is_fresh = rng.random(3) < 0.5
    rings = Rings(np.zeros(3, np.int64), heads, np.arange(3), *np.zeros((2, 3 * size), "i8"), size)
    queues = Queues(order, roles, bounds[:-1].copy(), bounds[1:], is_fresh.copy())

    wanted, rows, firsts, stopped = slab.copy(), heads.copy(), bounds[:-1].copy(), ([], [])
    counts, successors = [0, 0, 0], rings.successors.copy()
    for ring in range(3):
        for item in order[bounds[ring] : bounds[ring + 1]]:
            if roles[item] != 2:
                if (counts[ring] or not is_fresh[ring]) and any(wanted[rows[ring]] != starts[item]):
                    stopped[1].append(ring)
                    break
                row, rows[ring] = rows[ring], ring * size + (rows[ring] + 1) % size
                wanted[row], wanted[rows[ring]] = starts[item], ends[item]
                successors[row], counts[ring] = rows[ring], counts[ring] + 1
            firsts[ring] += 1
            if roles[item]:
                stopped[0].append(ring)
                break

    outputs = [Output(at, (Column(0, 0, width),), (width,), slab.dtype) for at in range(2)]
    copies = Gather(outputs, [slab.dtype])
    assert backend.append_queued(rings, queues, copies, 1, (slab,), [starts, ends]) == stopped
    assert_same((slab, heads, queues.firsts, rings.successors), (wanted, rows, firsts, successors))
    assert rings.counts.tolist() == counts
