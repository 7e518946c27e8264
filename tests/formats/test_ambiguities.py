"""Files as people really save them, where reading has to guess. Each warning's advice is tried."""

import ast
import json
import re

import numpy as np
import pytest

import rwrl_data as rd

pytestmark = pytest.mark.filterwarnings("error::rwrl_data.DataWarning")

LENGTHS = [200, 80, 200, 90]
ENDINGS = ["truncated", "terminated", "truncated", "terminated"]
STEP = np.concatenate([np.arange(float(n)) for n in LENGTHS])
TIMEOUTS, TERMINALS = (np.isin(np.arange(570), rows) for rows in ([199, 479], [279, 569]))
STEPS = {"observations": STEP, "actions": -STEP, "rewards": STEP + 1}
WHOLE = {**STEPS, "terminals": TERMINALS, "timeouts": TIMEOUTS}


def facts(episodes):
    return episodes.lengths.tolist(), [episode.ending for episode in episodes]


def warning_of(source, match, **options):
    with pytest.warns(rd.DataWarning) as caught:
        rd.load(source, **options)
    return next(str(x.message) for x in caught if re.search(match, str(x.message)))


def renamings(message):
    return [ast.literal_eval(x) for x in re.findall(r"rename=({.*?})", message)]


@pytest.mark.parametrize("more, options", [({"timeouts": TIMEOUTS}, {}), ({}, {"time_limit": 200})])
def test_terminals_that_are_set_at_time_limits_too(more, options):
    arrays = {**STEPS, "terminals": TERMINALS | TIMEOUTS, **more}
    as_dones, as_they_are = renamings(warning_of(arrays, "at every time limit", **options))
    assert facts(rd.load(arrays, rename=as_dones, **options)) == (LENGTHS, ENDINGS)
    assert facts(rd.load(arrays, rename=as_they_are, **options))[1] == ["terminated"] * 4


def test_dones_where_no_other_flag_is():
    arrays = {**WHOLE, "done": STEP == 99}
    cutting, aside = renamings(warning_of(arrays, "row 99: 'done' is set where no other flag"))
    assert len(rd.load(arrays, rename=cutting)) == 6
    assert facts(rd.load(arrays, rename=aside)) == (LENGTHS, ENDINGS)


@pytest.mark.parametrize(
    "name, values",
    [("done", np.zeros((570, 2))), ("episode_start", STEP), ("new_obs", np.zeros((570, 3)))],
)
def test_a_usual_name_for_something_else_stays_an_extra(name, values):
    [aside] = renamings(warning_of({**WHOLE, name: values}, "only kept as an extra"))
    assert name in rd.load({**WHOLE, name: values}, rename=aside)[0].extras


def test_next_observations_that_mostly_are_not_the_next_rows():
    arrays = {**WHOLE, "obs2": STEP / 100}
    separate, aside = renamings(warning_of(arrays, "most episodes have one step"))
    assert len(rd.load(arrays, rename=separate)) > 500
    assert facts(rd.load(arrays, rename=aside)) == (LENGTHS, ENDINGS)


def test_next_observations_from_after_a_reset():
    arrays = {**WHOLE, "next_observations": np.roll(STEP, -1)}
    aside, true = renamings(warning_of(arrays, "span a reset"))
    assert rd.load(arrays, rename=aside).num_transitions == 568
    assert rd.load(arrays, rename=true).num_transitions == 570
    run = np.arange(570.0)
    assert len(rd.load({**WHOLE, "observations": run, "next_observations": run + 1})) == 4


def test_a_saved_replay_buffer():
    [in_order] = renamings(warning_of({**WHOLE, "pos": np.array(280)}, "rows from 280 on"))
    assert len(rd.load({**WHOLE, "pos": np.array(280)}, rename=in_order)) == 4


def test_advice_fits_the_values():
    not_done = {**STEPS, "timeouts": TIMEOUTS, "not_done": 1.0 - TERMINALS}
    assert renamings(warning_of(not_done, "'not_done'"))[0] == {"not_done": "discounts"}
    ids = {**WHOLE, "episode_id": np.repeat(np.arange(4), LENGTHS)}
    assert len(renamings(warning_of(ids, "make flags of it"))) == 1


def test_masks_of_other_programs():
    flat = {**STEPS, "terminals": TERMINALS}
    for masks in (np.ones(570), TERMINALS * 1.0):
        warning_of({**flat, "masks": masks}, "read as OGBench data.*format='d4rl'")
    warning_of({**flat, "masks": STEP}, "'masks' may bear", time_limit=200)
    arrays = {**flat, "masks": 1.0 - TERMINALS}
    warning_of(arrays, "time_limit=")
    assert facts(rd.load(arrays, time_limit=200)) == (LENGTHS, ENDINGS)


def test_episode_files_with_a_flag_of_d4rls(tmp_path):
    rows = np.arange(5.0)
    for number in range(3):
        np.savez(
            tmp_path / f"{number}", observation=rows, action=rows, reward=rows, terminal=rows > 3
        )
    with pytest.raises(FileNotFoundError, match=r"\*\.npz"):
        rd.load(tmp_path)
    warning_of(tmp_path / "*.npz", "row 0 of each file.*format='npz_episodes'")
    episodes = rd.load(tmp_path, format="npz_episodes", rename={"terminal": "is_terminal"})
    assert episodes[0].action.tolist() == [1, 2, 3, 4]


def test_an_episode_unlike_the_first_is_not_called_damaged(tmp_path):
    for number, dtype in enumerate("dff"):
        rows = np.arange(5, dtype=dtype)
        np.savez(
            tmp_path / f"{number}", observation=rows, action=rows, reward=rows, discount=rows**0
        )
    with pytest.raises(rd.DataError, match=r"unlike in the first episode\.$"):
        rd.load(tmp_path)


def test_a_pattern_that_matches_two_formats(tmp_path):
    np.savez(tmp_path / "a", **WHOLE, next_observations=STEP + 1)
    rd.save(rd.load(tmp_path / "a.npz"), tmp_path / "b", format="minari")
    warning_of(tmp_path / "*", "which it matches too, is left out")


def test_a_dicts_episode_may_pass_the_limit_for_files(monkeypatch):
    monkeypatch.setenv("RWRL_DATA_MAX_RECORD_BYTES", "10000")
    run = np.arange(400_000.0)
    arrays = {"observations": run, "next_observations": run + 1, "actions": run, "rewards": run}
    assert rd.load({**arrays, "terminals": run < 0}).lengths.tolist() == [400_000]


@pytest.fixture
def episodes():
    return rd.load({**WHOLE, "next_observations": STEP + 1})


def test_no_dataset_is_saved_where_another_would_hide_it(episodes, tmp_path):
    rd.save(episodes, tmp_path / "set/1.0.0", format="rlds")
    with pytest.raises(FileExistsError, match="'rlds'"):
        rd.save(episodes, tmp_path / "set", overwrite=True)
    rd.save(episodes, tmp_path / "published")
    (tmp_path / "published/rwrl_data.json").unlink()
    with pytest.raises(FileExistsError, match="'shards'"):
        rd.save(episodes, tmp_path / "published", format="minari")


def test_an_overwrite_deletes_no_other_split(episodes, tmp_path):
    rd.save(episodes, tmp_path, format="rlds")
    info = json.loads((tmp_path / "dataset_info.json").read_text())
    info["splits"].append({**info["splits"][0], "name": "test"})
    (tmp_path / "dataset_info.json").write_text(json.dumps(info))
    with pytest.raises(FileExistsError, match="train, test"):
        rd.save(rd.open_dataset(tmp_path), tmp_path, format="rlds", overwrite=True)


def test_minaris_description_survives_a_conversion(episodes, tmp_path):
    episodes.metadata["minari"] = {"ref_max_score": 7.0, "total_steps": 1}
    rd.save(episodes, tmp_path, format="minari")
    facts = rd.load(tmp_path).metadata["minari"]
    assert (facts["ref_max_score"], facts["total_steps"]) == (7.0, 570)


@pytest.mark.parametrize("is_cached", [False, True])
def test_a_further_option_keeps_a_dataset_tied_to_its_files(episodes, tmp_path, is_cached):
    rd.save(episodes, tmp_path / "set")
    dataset = rd.open_dataset(tmp_path / "set", cache=tmp_path / "cache" if is_cached else None)
    rd.save(episodes[:2], tmp_path / "set", overwrite=True)
    with pytest.raises(rd.DataError, match=r"changed|replaced"):
        rd.load(dataset, allow_missing=True)


def test_the_cache_maps_large_metadata(tmp_path):
    np.savez(tmp_path / "flat", **WHOLE, qpos=np.arange(5000.0))
    for _ in range(2):
        qpos = rd.load(tmp_path / "flat.npz", cache=tmp_path / "cache").metadata["qpos"]
        assert qpos.tolist() == list(range(5000)) and not qpos.flags.owndata


def test_linked_shards_with_their_own_manifests_have_their_own_cache(episodes, tmp_path):
    for name in "ab":
        rd.save(rd.Episodes.from_episodes(episodes, metadata={"name": name}), tmp_path / name)
    [own], [linked] = ((tmp_path / name).glob("*-of-*") for name in "ab")
    linked.unlink()
    linked.symlink_to(own)
    names = [rd.load(x, cache=tmp_path / "cache").metadata["name"] for x in (own, linked)]
    assert names == ["a", "b"]


def test_terminals_at_every_hundredth_row_and_nowhere_else():
    rows = np.arange(350.0)
    arrays = {"observations": rows, "actions": rows, "rewards": rows, "timeouts": rows < 0}
    arrays["terminals"] = rows % 100 == 99
    message = warning_of(arrays, "at every time limit")
    as_dones, as_they_are = renamings(message)
    assert "time_limit=100" in str(message)
    assert rd.load(arrays, rename=as_dones, time_limit=100).endings[0] == "truncated"
    assert rd.load(arrays, rename=as_they_are).endings[0] == "terminated"
