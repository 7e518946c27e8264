"""Normalized scores, and their aggregate over tasks and seeds."""

import itertools
import math

import numpy as np
import pytest

import rwrl_data as rd


def evaluate(**options):
    env = rd.environment(None, "cartpole", "balance", time_limit=0.05, seed=0)
    return rd.evaluate(env, lambda _: [0.0], episodes=2, **options)


def test_a_random_policy_scores_0_and_an_expert_1():
    plain = evaluate()
    assert plain.normalized_score is None and "normalized" not in str(plain)
    result = evaluate(reference=(plain.mean - 1, plain.mean + 3))
    assert result.normalized_score == pytest.approx(0.25)
    assert "normalized score 25.0%" in str(result)
    assert evaluate(reference=np.array([-1, 0])).normalized_score == plain.mean + 1


@pytest.mark.parametrize("reference", [5, (1, 1), (2, 1), (0, math.nan), (0, 1, 2), ("0", "1")])
def test_a_bad_reference_is_refused(reference):
    with pytest.raises(ValueError, match=r"\(random, expert\)"):
        evaluate(reference=reference)


def test_a_dataset_without_references_gives_none():
    episodes = rd.Episodes.from_arrays([0.0], [0], [1], [1.0], absorbing=[1], last=[1])
    assert evaluate(dataset=episodes).normalized_score is None
    with pytest.raises(ValueError, match="no usable ref_min_score and ref_max_score"):
        evaluate(reference=episodes)


def test_the_iqm_is_of_runs_and_the_mean_and_median_of_tasks():
    result = rd.aggregate({"a": [0, 1, 2, 9], "b": [4, 6], "c": [3, 7, 50]})
    assert (result.iqm, result.mean, result.median) == pytest.approx((4.4, 28 / 3, 5))
    assert rd.aggregate({"c": [50, 3, 7], "b": [4, 6], "a": np.array([9, 1, 2, 0])}) == result


def test_the_interval_is_that_of_all_stratified_resamples():
    def iqm(runs):
        return np.mean(sorted(runs)[2:-2])

    a, b = [0.1, 0.9, 0.35, 0.62], [1.0, 0.2, 0.77]
    draws = itertools.product(itertools.product(a, repeat=4), itertools.product(b, repeat=3))
    every = [iqm([*x, *y, 0.5]) for x, y in draws]
    with pytest.warns(UserWarning, match="1 task with only one seed, such as 'c'"):
        result = rd.aggregate({"a": a, "b": b, "c": [0.5]}, confidence=0.8)
    assert result.iqm == pytest.approx(iqm([*a, *b, 0.5]))
    assert result.interval == pytest.approx(np.quantile(every, [0.1, 0.9]), abs=0.01)


@pytest.mark.filterwarnings("error")
def test_tasks_are_never_redrawn():
    assert rd.aggregate({str(n): [n, n] for n in range(70)}).interval == (34.5, 34.5)


def test_one_seed_bounds_nothing():
    with pytest.warns(UserWarning, match="only one seed"):
        result = rd.aggregate({"a": [1], "b": [2]})
    assert result.interval == (-math.inf, math.inf)
    assert str(result) == "IQM 1.5, mean 1.5, median 1.5"


@pytest.mark.parametrize(
    "scores, message",
    [
        ({}, "must be a dict"),
        ([[1, 2]], "must be a dict"),
        ({"a": [1, math.nan]}, r"scores\['a'\]\[1\] is nan"),
        *(({"a": x}, "one number for each seed") for x in ([], 1, [[1]], [None], ["1"])),
    ],
)
def test_bad_scores_are_refused(scores, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rd.aggregate(scores)
