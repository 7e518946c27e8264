import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same


@pytest.mark.filterwarnings("ignore:.*fork")
def test_each_recipe_has_five_lines_at_most_and_gives_its_batch(tmp_path, monkeypatch):
    page = Path(__file__).resolve().parents[3] / "docs/guides/training.md"
    text, names = page.read_text().partition("## Converting arrays")[0], {}
    monkeypatch.chdir(tmp_path)
    data, *recipes = re.findall(r"^```py(?:thon)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    assert max(len(list(filter(None, code.splitlines()))) for code in recipes) <= 5
    exec("\n".join([data, *recipes]), names)
    episodes = names["episodes"]

    assert names["state"] == 1000 and len(np.unique(names["losses"])) > 900
    chunks = rd.windows(episodes[:1], 5).map(names["chunk"])[:]
    n_step = rd.transitions(episodes[:1], n_step=5)[:46]
    assert_same(chunks._replace(action=chunks.action[:, 0]), n_step, 1e-5)
    extras = names["w"].extras
    near = extras["actor_steps"] <= 25
    assert_same(names["subgoal"][near], extras["actor"][near])
    assert names["safe"].extras["cost"].max() > 4 and names["budgets"].max() > 20
    assert (names["updates"].extras["source"].sum(1) == 128).all()
    is_first, relabelled = names["is_first"], names["relabelled"]
    assert is_first.any() and not names["is_terminal"].any()
    assert ((names["earned"] == 0) == is_first).all()
    assert ((relabelled.reward == 0) == (relabelled.extras["goal_steps"] == 1)).all()
    rewards = np.concatenate([batch.reward for batch in itertools.islice(names["loader"], 4)])
    assert set(rewards) == set(rd.transitions(episodes)[:].reward)
