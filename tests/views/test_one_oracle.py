"""Views give what the oracle's plain loops do, from every kind of store.

`make test` holds the kernel to this, and `make test-twins` its twins.
"""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rwrl_data as rd
from tests import oracle
from tests.oracle import in_a_wrapped_buffer
from tests.sources import as_png
from tests.support import assert_same, extras_of, random_episodes, stack, with_costs


def in_a_slice(listed):
    return rd.Episodes.from_episodes([listed[-1], *listed, listed[0]])[1:-1]


SOURCES = [rd.Episodes.from_episodes, in_a_slice, in_a_wrapped_buffer, as_png]


@pytest.mark.parametrize("source_of", SOURCES)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    form=st.sampled_from([{}, {"flat": True}, {"frame_stack": 3}]),
    n_step=st.sampled_from([1, 2, 5, 100]),
    window=st.tuples(st.integers(1, 8), st.integers(1, 3), st.booleans()),
)
def test_transitions_and_windows(source_of, seed, form, n_step, window):
    listed = oracle.with_images(random_episodes(seed, text="flat" not in form))
    given = listed = with_costs(listed)
    if source_of is in_a_wrapped_buffer:
        listed = oracle.as_a_buffer_holds(given)
    options = {"gamma": 0.9, "extras": (*extras_of(listed), "costs_to_go"), **form}
    span = dict(zip(("length", "stride", "pad"), window, strict=True))
    source = source_of(given)
    steps = rd.transitions(source, n_step=n_step, sums=["costs"], **options)[:]
    windows = rd.windows(source, **span, **options)
    expected = itertools.chain(
        *oracle.transitions(listed, n_step=n_step, sums=["costs"], **options)
    )
    assert_same(steps, stack(expected), 1e-6)
    expected = oracle.windows(listed, **span, **options)
    assert len(windows) == len(expected)
    if expected:
        assert_same(windows[:], stack(expected), 1e-6)


@pytest.mark.parametrize("source_of", SOURCES)
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    span=st.tuples(st.integers(1, 9), st.integers(0, 4), st.integers(1, 3)),
    history=st.sampled_from([None, 1, 3]),
    flat=st.booleans(),
)
def test_chunks(source_of, seed, span, history, flat):
    given = oracle.with_images(random_episodes(seed, text=not flat))
    listed = oracle.as_a_buffer_holds(given) if source_of is in_a_wrapped_buffer else given
    options = dict(
        zip(("horizon", "before", "stride"), span, strict=True), history=history, flat=flat
    )
    found = rd.chunks(source_of(given), extras=oracle.CHUNK_EXTRAS, **options)[:]
    assert_same(found, stack(oracle.chunks(listed, **options)))


@pytest.mark.parametrize("source_of", SOURCES)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 10**6),
    form=st.sampled_from([{}, {"flat": True}, {"frame_stack": 3}]),
    span=st.tuples(st.integers(1, 6), st.integers(1, 3), st.booleans()),
)
def test_sequences(source_of, seed, form, span):
    given = with_costs(oracle.with_images(random_episodes(seed, text="flat" not in form)))
    given = [x for x in given if len(x) > 1 or x.has_final_observation]
    listed = oracle.as_a_buffer_holds(given) if source_of is in_a_wrapped_buffer else given
    options = dict(zip(("length", "stride", "across_episodes"), span, strict=True), **form)
    options |= {"gamma": 0.9, "extras": (*extras_of(listed), "costs_to_go")}
    view = rd.sequences(source_of(given), **options)
    expected = oracle.sequences(listed, **options)
    assert len(view) == len(expected)
    if expected:
        assert_same(view[:], stack(expected), 1e-6)
