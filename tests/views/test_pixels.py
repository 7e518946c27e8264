import numpy as np
import pytest

import rwrl_data as rd
from tests.support import assert_same


def episode(first, steps):
    values = np.arange(first, first + steps + 1)
    frames = np.broadcast_to(values.astype(np.uint8)[:, None, None, None], (steps + 1, 6, 8, 3))
    return rd.Episode({"pixels": frames, "state": values}, values[:-1], values[:-1], np.ones(steps))


@pytest.fixture(params=["episodes", "buffer"])
def source(request):
    episodes = rd.Episodes.from_episodes([episode(10, 3), episode(20, 2)])
    if request.param == "episodes":
        return episodes
    buffer = rd.ReplayBuffer(rd.Episodes.from_episodes([episode(0, 4)]), 5)
    buffer.extend(episodes)
    return buffer


def test_frame_stacks_stay_within_their_episode(source):
    batch = rd.transitions(source, frame_stack=3)[:]
    assert batch.observation["pixels"].shape == (5, 3, 6, 8, 3)
    stacks = [
        x["pixels"][:, :, 0, 0, 0].tolist() for x in (batch.observation, batch.next_observation)
    ]
    assert stacks[0] == [[10, 10, 10], [10, 10, 11], [10, 11, 12], [20, 20, 20], [20, 20, 21]]
    assert stacks[1] == [[10, 10, 11], [10, 11, 12], [11, 12, 13], [20, 20, 21], [20, 21, 22]]
    assert batch.next_observation["state"].tolist() == [11, 12, 13, 21, 22]
    assert_same(
        rd.windows(source, 3, frame_stack=3)[0].observation["pixels"],
        batch.observation["pixels"][:3],
    )


def test_scaling_touches_only_images(source):
    batch = rd.scaled(rd.paired(rd.transitions(source))).sample(9, rng=0).second.next_observation
    assert_same(batch["pixels"][:, 0, 0, 0], batch["state"].astype("f4") / np.float32(255))


def test_pairs_are_independent_and_last_steps_go_without_bias(source):
    view = rd.without_last_steps(rd.transitions(source))
    assert view[:].action.tolist() == [10, 11, 20]
    pairs = rd.paired(view).sample(9000, rng=0)
    _, counts = np.unique(pairs.first.action * 100 + pairs.second.action, return_counts=True)
    assert counts == pytest.approx([1000] * 9, rel=0.12)


def test_a_patch_at_a_fixed_place_leaves_the_store_alone(source):
    plain = rd.transitions(source)[:]
    batch = rd.distracted(rd.transitions(source), 2, [255, 0, 7], position=(4, 1))[:]
    assert_same(rd.transitions(source)[:], plain)
    for observation in (plain.observation, plain.next_observation):
        observation["pixels"][:, 4:6, 1:3] = 255, 0, 7
    assert_same(batch, plain)


def test_a_random_patch_is_the_same_throughout_a_row(source):
    view = rd.distracted(rd.paired(rd.transitions(source, frame_stack=2)), 3, 255)
    pair = view.sample(600, rng=1)
    masks = np.array(
        [x["pixels"] == 255 for t in pair for x in (t.observation, t.next_observation)]
    )
    patch = masks[0, :, 0, :, :, 0]
    assert (masks == patch[None, :, None, :, :, None]).all()
    assert (patch.sum((1, 2)) == 9).all() and (patch.any(1).sum(1) == 3).all()
    assert len(np.unique(patch, axis=0)) == 4 * 6
    assert_same(view.sample(600, rng=1), pair)


def test_random_views_resume_exactly(source):
    iterator = rd.batches(rd.distracted(rd.paired(rd.transitions(source)), 2, 255), 4)
    next(iterator)
    state, expected = iterator.get_state(), next(iterator)
    iterator.set_state(state)
    assert_same(next(iterator), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 7}, "7 pixels doesn't fit 'pixels', which is 6 by 8"),
        ({"position": (5, 0)}, r"at \(5, 0\) doesn't fit"),
        ({"value": 300}, "'pixels' holds uint8"),
        ({"keys": "state"}, "Valid: pixels"),
    ],
)
def test_a_bad_patch_is_refused(source, options, message):
    with pytest.raises(ValueError, match=message):
        rd.distracted(rd.transitions(source), **{"size": 2, "value": 0, **options})


def test_a_patch_finds_stacked_grey_frames_and_spares_states_and_padding():
    observation = {"grey": np.zeros((3, 8, 8), np.uint8), "state": np.zeros((3, 3, 3), "f4")}
    episodes = rd.Episodes.from_episodes([rd.Episode(observation, [0, 0], [0, 0], [1, 1])])
    view = rd.scaled(rd.windows(episodes, 3, pad=True, frame_stack=4))
    found = rd.distracted(view, 2, 1.0)[0].observation
    assert found["grey"].sum((2, 3)).tolist() == [[4] * 4, [4] * 4, [0] * 4]
    assert not found["state"].any()
    with pytest.raises(ValueError, match="Pair first"):
        rd.paired(rd.distracted(view, 2, 1.0))
