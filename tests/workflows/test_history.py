import pytest

import rwrl_data as rd
from tests.support import assert_same, stack


@pytest.mark.parametrize("flat", [False, True])
def test_an_environments_history_has_the_columns_of_a_view(tmp_path, flat):
    env = rd.environment(None, "cartpole", "swingup", time_limit=0.05)
    path = rd.record(env, "random", tmp_path, episodes=1)
    plain, stacked = (rd.environment_for(path, flat=flat, history=x, seed=3) for x in (None, 3))
    for _ in range(2):
        steps = [[x.reset(), *(x.step([0.5]) for _ in range(5))] for x in (plain, stacked)]
        seen, found = (stack([step.observation for step in own]) for own in steps)
        episodes = rd.Episodes.from_episodes([rd.Episode(seen, [0] * 5, [0] * 5, [1] * 5)])
        view = rd.transitions(episodes, flat=flat, history=3)
        assert_same(found, stack([view[0].observation, *(x.next_observation for x in view)]))
    assert stacked.observation_spec() == view.spec.observation
