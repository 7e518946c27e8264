import numpy as np
import pytest

import rwrl_data as rd
from tests.support import counter


def costly(**extras):
    extras = {"cost": np.ones(7, int), **extras}
    return rd.Episodes.from_episodes([counter(n, 7, extras=extras) for n in range(2)])


def test_a_cost_of_one_a_step_sums_to_five_and_to_less_near_the_end():
    batch = rd.transitions(costly(), n_step=5, gamma=1, sums="cost", extras="cost_to_go")[:]
    assert batch.extras["cost"].tolist() == [5, 5, 5, 4, 3, 2, 1] * 2
    assert batch.extras["cost_to_go"].tolist() == [7, 6, 5, 4, 3, 2, 1] * 2
    assert rd.transitions(costly(), sums="cost")[:].extras["cost"].dtype == np.float32


def test_a_one_step_cost_beside_a_five_step_reward_is_warned_of():
    with pytest.warns(UserWarning, match=r"write sums=\['cost'\]"):
        assert rd.transitions(costly(), n_step=5, extras="cost")[0].extras["cost"] == 1


def test_a_stored_field_keeps_a_name_that_ends_in_to_go():
    view = rd.transitions(costly(cost_to_go=np.full(7, 9)), extras="cost_to_go")
    assert view[0].extras["cost_to_go"] == 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sums": "task"}, r"holds text.*extras=\['task'\]"),
        ({"extras": "task_to_go"}, "task_to_go needs numbers"),
        ({"sums": "costs"}, "Did you mean 'cost'"),
        ({"sums": "timestep"}, "Unknown extra to sum 'timestep'. Valid: cost."),
        ({"extras": "costs_to_go"}, "Did you mean 'cost_to_go'"),
    ],
)
def test_what_cannot_be_summed_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        rd.transitions(costly(task=["lift"] * 7), n_step=2, **options)


def test_a_state_knows_whether_a_cost_was_summed():
    summed, plain = (rd.batches(rd.transitions(costly(), sums=x), 2) for x in ("cost", ()))
    for one, other in ((summed, plain), (plain, summed)):
        with pytest.raises(ValueError, match="sums="):
            one.set_state(other.get_state())


def test_a_mixture_warns_if_only_some_of_its_views_sum_an_extra():
    views = [rd.transitions(costly(x=np.ones(7)), n_step=2, **{y: "x"}) for y in ("sums", "extras")]
    with pytest.warns(UserWarning, match="differ in sums="):
        rd.mix(views, [1, 1], 2)
