"""What a normalizer is fitted to, and its options for robots' actions."""

import numpy as np
import pytest

import rwrl_data as rd
from rwrl_data.files.frames import frames as frames_module
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
BOTH = ("observation", "action")


def demonstration(action, state=None):
    steps = len(action["arm"] if isinstance(action, dict) else action)
    observation = {
        "state": np.zeros(steps) if state is None else state,
        "camera": np.zeros((steps, 8, 8, 3), "u1"),
    }
    return rd.Episode(
        observation, action, np.zeros(steps), np.ones(steps), has_final_observation=False
    )


def robot(seed):
    rng = np.random.default_rng(seed)
    walks = (np.float32(rng.normal(seed, 1, (steps, 3)).cumsum(0)) for steps in (40, 7, 25))
    return rd.Episodes.from_episodes(demonstration(x[1:], x[:-1]) for x in walks)


def relative(batch):
    return batch._replace(action=batch.action - batch.observation["state"][:, None])


def test_relative_actions_without_padding_and_without_decoding(tmp_path, monkeypatch):
    with pytest.warns(rd.DataWarning):
        rd.save(robot(1), tmp_path, format="rlds")
    truth = np.concatenate(
        [x.action[t : t + 4] - x.observation["state"][t] for x in robot(1) for t in range(len(x))]
    )
    view = rd.random_shift(rd.chunks(rd.load(tmp_path, images="encoded"), 4).map(relative), 1)
    monkeypatch.setattr(frames_module, "_decode_run", None)
    normalizer = rd.Normalizer.fit(view, fields="action")
    np.testing.assert_allclose(
        [normalizer.mean, normalizer.std], [truth.mean(0, float), truth.std(0, float)]
    )
    monkeypatch.setattr("rwrl_data.files.frames.pictures._decoded_by_pillow", None)
    rd.Normalizer.fit([tmp_path, view], fields=BOTH, keys="state")


def test_a_map_that_needs_the_pixels_gets_them(tmp_path):
    with pytest.warns(rd.DataWarning):
        rd.save(robot(1), tmp_path, format="rlds")
    view = rd.chunks(rd.load(tmp_path, images="encoded"), 1)
    for pixels in (lambda x: x + 2, lambda x: np.ndarray.__add__(x, 2)):
        mapped = view.map(
            lambda b, f=pixels: {"action": f(b.observation["camera"]).mean((1, 2, 3))}
        )
        assert rd.Normalizer.fit(mapped, fields="action").mean == 2
    assert not rd.Normalizer.fit(rd.scaled(view)).mean["camera"].any()


@pytest.mark.parametrize("options", [{}, {"history": 2}, {"flat": True, "history": 3}])
def test_a_views_steps_are_those_of_its_episodes(options):
    truth = rd.Normalizer.fit(robot(0), keys="state", fields=BOTH)
    view = rd.chunks(robot(0), 1, keys="state", **options)
    assert_same(view.map(rd.Normalizer.fit(view, fields=BOTH))[:], view.map(truth)[:], 1e-6)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_several_datasets_count_as_one(method, tmp_path):
    rd.save(robot(1), tmp_path)
    options = {"keys": "state", "fields": BOTH, "method": method}
    found = rd.Normalizer.fit([tmp_path, robot(2), rd.open_dataset(tmp_path)[:1]], **options)
    truth = rd.Normalizer.fit(robot(1) + robot(2) + robot(1)[:1], **options)
    assert_same(*(rd.chunks(robot(1), 2).map(x)[:] for x in (found, truth)), 1e-6)
    with pytest.raises(ValueError, match=r"'action' is \[3\] in dataset 0, but \[\] in dataset 1"):
        rd.Normalizer.fit([tmp_path, rd.Episodes.example()], fields="action")


def test_keys_name_leaves_of_the_action():
    action = {"arm": np.float32([0, 4]), "gripper": np.float32([0, 1])}
    episodes = rd.Episodes.from_episodes([demonstration(action)])
    for keys, fields in ("arm", "action"), (["state", "action:arm"], BOTH):
        found = rd.Normalizer.fit(episodes, keys=keys, fields=fields)(action, field="action")
        assert rd.to_lists(found) == {"arm": [-1, 1], "gripper": [0, 1]}


def test_skip_and_clip_are_saved(tmp_path):
    episodes = rd.Episodes.from_episodes([demonstration(np.float32([[0, 10], [4, 30]]))])
    fitted = rd.Normalizer.fit(
        episodes, fields="action", method="minmax", skip={"action": [-1]}, clip=True
    )
    fitted.save(tmp_path / "a.json")
    for normalizer in (fitted, rd.Normalizer.load(tmp_path / "a.json")):
        assert normalizer([[3, 20], [9, -50]]).tolist() == [[0.5, 20], [1, -50]]
        assert normalizer.inverse([2, 20]).tolist() == [6, 20]
    import tensorflow as tf

    assert fitted(tf.constant([-9.0, 7])).numpy().tolist() == [-1, 7]
    assert rd.Normalizer.fit(episodes, fields="action", clip=2.5)([99, 0]).tolist() == [2.5, -2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": {"action": [0]}}, r"fields=\['observation', 'action'\]"),
        (
            {"skip": {"action": [3]}, "fields": "action"},
            r"last axis of 'action', which is float32\[3\]",
        ),
        ({"keys": "stat"}, "Did you mean 'state'"),
        ({"clip": True}, "clip=5"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        rd.Normalizer.fit(robot(0), **options)


def test_noise_with_a_few_real_values_is_warned_of():
    action = np.random.default_rng(0).normal(0, 1e-7, 1000).astype("f4")
    action[::200] = 0.5
    episodes = rd.Episodes.from_episodes([demonstration(action)])
    with pytest.warns(UserWarning, match="'action' hardly varies.*minmax"):
        rd.Normalizer.fit(episodes, fields="action", method="quantile")
    with pytest.warns(UserWarning, match="lost to clipping"):
        rd.Normalizer.fit(episodes, fields="action", method="quantile", clip=True)
    assert rd.Normalizer.fit(episodes, fields="action", method="minmax")(0.5) == pytest.approx(1)


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_a_joint_that_only_jitters_is_not_scaled(method):
    joint = np.where(
        np.arange(100) % 2, np.float32(1.57), np.nextafter(np.float32(1.57), np.float32(2))
    )
    normalizer = rd.Normalizer.fit(
        rd.Episodes.from_episodes([demonstration(joint)]), fields="action", method=method
    )
    assert normalizer(1.571) == pytest.approx(0.001, abs=1e-6)


def test_a_map_that_takes_the_history_away_or_pads():
    view = rd.chunks(robot(0), 2, history=2)
    newest = view.map(lambda b: {"observation": {"state": b.observation["state"][:, -1, :2]}})
    assert rd.Normalizer.fit(newest).mean["state"] == pytest.approx(
        rd.Normalizer.fit(robot(0)).mean["state"][:2]
    )
    with pytest.raises(ValueError, match="before its actions are padded"):
        rd.Normalizer.fit(view.map(lambda b: b._replace(mask=b.action > 0)), fields="action")


def test_a_refitted_normalizer_has_the_digest_that_released_states_hold():
    values = np.float32(np.arange(300_003) ** 2 % 1009 / 7).reshape(-1, 3)
    episodes = rd.Episodes.from_episodes(
        [rd.Episode(values, values[1:], values[1:, 0], np.ones(100_000))]
    )
    identity = rd.transitions(episodes).map(rd.Normalizer.fit(episodes)).identity()
    assert identity["augmentations"] == [{"normalizer": "ce6636fb9273c1efa82a4783ce4e4d3b"}]
