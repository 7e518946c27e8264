"""LeRobot's writer, validation, fitting and the report give one result for any `workers`."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.formats.lerobot import writing
from rwrl_data.formats.passes.parts import PartSize
from rwrl_data.support.limits import LimitError
from rwrl_data.workflows import validation
from rwrl_data.workflows.report.survey import survey
from tests.formats.test_lerobot_writer import assert_same_but_for_the_codec, demonstrations

pytestmark = pytest.mark.filterwarnings("ignore::rwrl_data.DataWarning")

BOTH = "observation", "action"
CUTTERS = "workflows.validation", "workflows.summary", "workflows.report.survey"
CUTTERS += "transforms.pieces", "formats.lerobot.writing"


def cut_into(size, monkeypatch):
    for module in CUTTERS:
        monkeypatch.setattr(f"rwrl_data.{module}._PART_SIZE", PartSize(size, size))


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    cut_into(1, monkeypatch)


@pytest.fixture(scope="module")
def threads():
    with ThreadPoolExecutor(3) as executor:
        yield executor


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def walks(count=12, rewards=None):
    """Of uneven lengths. Only some have a final observation, and one rests."""
    rng = np.random.default_rng(0)
    for number in range(count):
        steps, has_final = 12 + number * 7 % 23, number % 3 > 0
        observation = {"x": rng.normal(1e3, 1, (steps + has_final, 3))}
        action = rng.normal(size=(steps, 2)).astype("f4") * (number != 7)
        reward = np.full(steps, (rewards or {}).get(number, number % 5), np.float32)
        extras = {"task": np.array([f"task {(count - number + t // 9) % 7}" for t in range(steps)])}
        fields = observation, action, reward, np.ones(steps)
        yield rd.Episode(*fields, extras=extras, has_final_observation=has_final)


def damage(file):
    """The last record."""
    content = bytearray(file.read_bytes())
    content[-10] ^= 1
    file.write_bytes(content)


def test_lerobot_has_the_same_bytes_for_any_workers_and_after_a_failure(
    tmp_path, threads, monkeypatch
):
    rd.save(demonstrations(), tmp_path / "source", num_shards=3)
    source = rd.open_dataset(tmp_path / "source")
    for name, workers in {"alone": None, "threads": threads, "processes": 2}.items():
        rd.save(source, tmp_path / name, format="lerobot", fps=10, workers=workers)
    expected = contents(tmp_path / "alone")
    assert contents(tmp_path / "threads") == contents(tmp_path / "processes") == expected
    assert sum(name.endswith(".mp4") for name in expected) == 3
    assert_same_but_for_the_codec(tmp_path / "alone", list(demonstrations()))

    write_part, begun = writing.draft_part, []

    def failing_once(plan, content, number, files):
        begun.append(number)
        result = write_part(plan, content, number, files)
        if begun == [0, 1]:
            raise OSError("gone")
        return result

    monkeypatch.setattr(writing, "draft_part", failing_once)
    with pytest.raises(OSError, match="gone"):
        rd.save(source, tmp_path / "resumed", format="lerobot", fps=10)
    rd.save(source, tmp_path / "resumed", format="lerobot", fps=10)
    assert begun == [0, 1, 1, 2] and contents(tmp_path / "resumed") == expected
    assert len(os.listdir(tmp_path)) == 5


def test_lerobots_numbers_and_statistics_hold_past_skipped_episodes(tmp_path, threads):
    episodes = list(walks(6))
    rd.save(episodes, tmp_path / "source", num_shards=6)
    damage(sorted(tmp_path.glob("source/*tfrecord*"))[2])
    del episodes[2]
    source = rd.open_dataset(tmp_path / "source", skip_damaged=True)
    rd.save(source, tmp_path / "set", format="lerobot", workers=threads)
    data, listed, tasks = (
        pyarrow.parquet.read_table(tmp_path / "set" / x).to_pydict()
        for x in ("data", "meta/episodes", "meta/tasks.parquet")
    )
    lengths = [len(x) for x in episodes]
    assert data["index"] == list(range(sum(lengths)))
    assert data["episode_index"] == np.repeat(range(5), lengths).tolist()
    texts = [text for x in episodes for text in x.extras["task"]]
    assert [tasks["task"][n] for n in data["task_index"]] == texts
    assert listed["episode_index"] == listed["data/file_index"] == list(range(5))
    assert listed["dataset_to_index"] == np.cumsum(lengths).tolist()
    assert np.ravel(listed["stats/index/min"]).tolist() == listed["dataset_from_index"]
    stats = json.loads((tmp_path / "set/meta/stats.json").read_text())
    for name in ("observation.x", "action", "index", "task_index"):
        rows = np.reshape(data[name], (sum(lengths), -1))
        truth = {"mean": rows.mean(0), "std": rows.std(0), "max": rows.max(0), "count": [len(rows)]}
        for figure, wanted in {**truth, "q10": np.quantile(rows, 0.1, 0)}.items():
            assert stats[name][figure] == pytest.approx(wanted)


def test_lerobots_sampled_quantiles_weigh_parts_by_their_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("rwrl_data.formats.lerobot.statistics._SAMPLED_VALUES", 900)
    values = np.split(np.arange(10_000.0), [500, 9000, 9500])
    episodes = [rd.Episode(np.r_[x, 0], x, x, np.ones(len(x))) for x in values]
    rd.save(rd.Episodes.from_episodes(episodes), tmp_path, format="lerobot")
    stats = json.loads((tmp_path / "meta/stats.json").read_text())["action"]
    found = np.ravel([stats[x] for x in ("q10", "q50", "q90")])
    assert found == pytest.approx([1000, 5000, 9000], abs=500)


@pytest.mark.parametrize("format", ["shards", "rlds", "lerobot", "minari", "d4rl"])
def test_faults_are_those_of_one_pass(format, tmp_path, threads, monkeypatch):
    path = tmp_path / ("set.hdf5" if format == "d4rl" else "set-v0")
    monkeypatch.setattr("rwrl_data.formats.rlds.writing.SHARD_BYTES", 3000)
    episodes = [x for x in walks(rewards={1: np.nan, 8: np.inf}) if x.has_final_observation]
    rd.save(episodes, path, format=format, num_shards=4 if format == "shards" else None)
    if shards := sorted(path.glob("*tfrecord*")):
        damage(shards[1])
        shards[-1].write_bytes(shards[-1].read_bytes()[:-5])
    found = rd.validate(path)
    assert rd.validate(path, workers=2 if format == "shards" else threads) == found
    assert "NaN" in found[0] and len(found) >= 2 + 2 * bool(shards)
    cut_into(2**30, monkeypatch)
    assert rd.validate(path) == rd.validate(path, workers=threads) == found


def test_an_error_that_stops_reading_comes_after_the_faults_before_it(
    tmp_path, threads, monkeypatch, capsys
):
    rd.save(walks(6, {1: np.nan, 2: np.inf, 3: 99, 5: np.nan}), tmp_path, num_shards=3)
    selection = rd.open_dataset(tmp_path)[[5, 0, 2]]
    assert rd.validate(selection, workers=threads) == rd.validate(tmp_path)[:0:-1]
    faulty_values = validation._faulty_values

    def limited(episode, *arguments):
        if episode[0]["reward",][0] == 99:
            raise LimitError("Too large.")
        return faulty_values(episode, *arguments)

    monkeypatch.setattr(validation, "_faulty_values", limited)
    *faults, last = found = rd.validate(tmp_path, workers=threads)
    assert len(faults) == 2 and last == "Too large. The rest was not checked."
    assert main(["validate", str(tmp_path), "--workers", "1"]) == 1
    assert capsys.readouterr().out.splitlines() == [*found, "3 faults; 4 episodes read."]


@pytest.mark.parametrize("method", ["standard", "minmax", "quantile"])
def test_a_normalizer_has_the_same_bits(method, tmp_path, threads, monkeypatch):
    monkeypatch.setattr("rwrl_data.formats.reader.PIECE_BYTES", 4000)
    monkeypatch.setattr("rwrl_data.transforms.fitting._MOST_SAMPLED_VALUES", 1000)
    rd.save(walks(), tmp_path / "plain", num_shards=5)
    rd.save(walks(), tmp_path / "gzip", num_shards=3, compress=True)
    rd.save(walks(), tmp_path / "damaged", num_shards=4)
    damage(sorted(tmp_path.glob("damaged/*tfrecord*"))[1])
    dataset = rd.open_dataset(tmp_path / "plain")
    several = [dataset[[9, 2, 2, 5, 0]], rd.load(dataset), tmp_path / "gzip", dataset]
    for data, workers in (
        (several, threads),
        (rd.open_dataset(tmp_path / "damaged", skip_damaged=True), threads),
        (dataset, 2 if method == "quantile" else threads),
    ):
        for name, own in {"alone": None, "shared": workers}.items():
            rd.Normalizer.fit(data, fields=BOTH, method=method, workers=own).save(tmp_path / name)
        assert (tmp_path / "shared").read_bytes() == (tmp_path / "alone").read_bytes()


def test_a_view_is_measured_here_and_may_fill_the_sample(tmp_path, threads, monkeypatch):
    monkeypatch.setattr("rwrl_data.transforms.fitting._MOST_SAMPLED_VALUES", 300)
    rd.save(walks(), tmp_path, num_shards=3)
    data = [rd.transitions(rd.load(tmp_path))] * 2 + [tmp_path]
    with pytest.warns(UserWarning, match="measures a view alone"):
        shared = rd.Normalizer.fit(data, method="quantile", workers=threads)
    assert (shared.std["x"] == rd.Normalizer.fit(data, method="quantile").std["x"]).all()


def test_the_report_and_the_summary_are_those_of_one_pass(tmp_path, threads, monkeypatch, capsys):
    monkeypatch.setattr("rwrl_data.workflows.report.distributions.MOST_TEXTS", 2)
    rd.save(walks(rewards={4: np.nan}), tmp_path / "set", num_shards=5)

    def outputs(*options):
        page = tmp_path / "page.html"
        assert main(["report", str(tmp_path / "set"), "--output", str(page), *options]) == 0
        assert main(["inspect", str(tmp_path / "set"), "--json", *options]) == 0
        return page.read_bytes(), capsys.readouterr().out

    found = outputs()
    assert list(survey(reader_of(tmp_path / "set"), threads).standouts.by_episode) == [7]
    cut_into(2**30, monkeypatch)
    assert outputs() == found
    monkeypatch.undo()
    cut_into(1, monkeypatch)
    assert outputs("--workers", "2") == outputs()
