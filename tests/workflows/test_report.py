import base64
import io
import tracemalloc

import lxml.html
import numpy as np
import pytest
from matplotlib.image import imread

import rwrl_data as rd
from rwrl_data.cli.main import main
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.formats import reader as reader_module
from rwrl_data.support.errors import counted
from rwrl_data.workflows.report.distributions import BINS, Histograms
from rwrl_data.workflows.report.page import write_report
from rwrl_data.workflows.report.survey import survey
from tests import support

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

MARKUP = "<script>\"'&amp;$\\frac{$"


def saved(episodes, folder):
    if isinstance(episodes, list):
        episodes = rd.Episodes.from_episodes(episodes)
    rd.save(episodes, folder / "data")
    return reader_of(folder / "data")


def report(episodes, folder, title="data"):
    write_report({title: saved(episodes, folder)}, folder / "page.html")
    return lxml.html.fromstring((folder / "page.html").read_bytes())


def observing(observation, **options):
    steps = len(next(iter(observation.values()))) - 1
    return rd.Episode(observation, np.zeros(steps), np.ones(steps), np.ones(steps), **options)


def figures(page, title):
    return [x.text_content() for x in page.iter("figure") if x[0].text_content() == title]


def test_the_command_writes_the_page(tmp_path, capsys):
    saved(support.counters(4, 2, 3), tmp_path)
    output = tmp_path / "new/page.html"
    assert main(["report", str(tmp_path / "data"), "--output", str(output)]) == 0
    assert capsys.readouterr().out == f"{output}\n"
    page = lxml.html.fromstring(output.read_bytes())
    assert "3 episodes (3 truncated), 9 transitions" in page.text_content()
    assert "Episode 2 (highest return): return 60,004, 3 steps" in page.text_content()
    assert "Episode 0 (lowest return): return 7, 4 steps" in page.text_content()
    assert len(figures(page, "observation:x")) == 2


@pytest.mark.parametrize("seed", range(8))
def test_figures_equal_numpys_on_any_data_in_small_pieces(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "PIECE_BYTES", 2000)
    episodes = support.random_episodes(seed)
    page = report(episodes, tmp_path)
    assert counted(len(episodes), "episode") in page.text_content()
    assert all(link.startswith("data:") for _, _, link, _ in page.iterlinks())
    found = survey(reader_of(tmp_path / "data"))
    for leaf, histograms in found.histograms.items():
        values = np.concatenate([episode.leaves()[leaf.path] for episode in episodes])
        for number, column in enumerate(values.reshape(-1, len(histograms.low)).T.astype(float)):
            assert histograms.counts(number).sum() == len(column)
            assert (histograms.low[number], histograms.high[number]) == (min(column), max(column))
            expected = pytest.approx((column.mean(), column.std()), rel=1e-6, abs=1e-9)
            assert histograms.mean_and_deviation(number) == expected
    for each in found.trajectories:
        reward = next(rows for leaf, (_, rows) in each.leaves.items() if leaf.name == "reward")
        np.testing.assert_array_equal(reward[:, 0], episodes[each.index].reward)


def test_bins():
    values = np.random.default_rng(0).normal(size=1000)
    assert Histograms.of(values).counts(0).tolist() == np.histogram(values, BINS)[0].tolist()
    assert Histograms.of(np.array([True, False, True])).counts(0).tolist() == [1, 2]
    assert Histograms.of(np.arange(-50, 49)).counts(0).tolist() == [3] * 33


def test_odd_values_are_named_and_not_drawn(tmp_path):
    observation = {
        "some": [1, np.nan, 3, np.inf],
        "none": [np.nan] * 4,
        "same": [2.5] * 4,
        "huge": [-1.7e308, 0, 0, 1.7e308],
    }
    page = report([observing(observation)], tmp_path)
    assert "mean 2, sd 11 NaN, 1 infinite" in figures(page, "observation:some")[0]
    assert "no finite values4 NaN" in figures(page, "observation:none")[0]
    assert "always 2.5" in figures(page, "observation:same")[0]
    assert "mean 0, sd 1.202e+308" in figures(page, "observation:huge")[0]
    assert not any("n" in path.get("d") for path in page.iter("path"))


def test_an_episode_is_drawn_though_no_return_is_finite(tmp_path):
    page = report([support.counter(0, 2, reward=[np.inf, -np.inf])], tmp_path)
    assert "Episode 0 (first): return nan" in page.text_content()


def test_users_text_stays_text(tmp_path):
    episode = observing({MARKUP: [0.0, 1.0], "said": [MARKUP, MARKUP]}, info={"note": MARKUP})
    page = report(rd.Episodes.from_episodes([episode], metadata={MARKUP: MARKUP}), tmp_path, MARKUP)
    assert not list(page.iter("script"))
    assert page.findtext(".//h1") == MARKUP
    assert len(figures(page, f"observation:{MARKUP}")) == 2
    rows = [[cell.text_content() for cell in row] for row in page.iter("tr")]
    assert [MARKUP, "2"] in rows and [MARKUP, MARKUP] in rows


def test_images_are_shown_as_frames(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 16, 12, 3), np.uint8)
    page = report([observing({"pixels": pixels})], tmp_path)
    frames = [base64.b64decode(x.get("src").partition(",")[2]) for x in page.iter("img")]
    assert len(frames) == 8
    np.testing.assert_allclose(imread(io.BytesIO(frames[-1]))[..., :3] * 255, pixels[-1], atol=0.01)


def test_it_says_what_it_leaves_out(tmp_path):
    observation = {
        "many": np.zeros((1100, 300), np.float32),
        "vast": np.zeros((1100, 900), np.float32),
        "said": [str(n) for n in range(1100)],
    }
    page = report([observing(observation)], tmp_path)
    assert figures(page, "observation:many[299]") and len(figures(page, "action")) == 2
    said = " ".join(item.text_content() for item in page.iter("li"))
    assert "observation:vast: its 900 dimensions are pooled" in said
    assert "observation:many: trajectories show the first 47 of 300" in said
    assert "leaves out 100 values" in said and "500 evenly spaced steps" in said


def test_no_episodes(tmp_path, monkeypatch):
    dataset = saved(support.counters(3), tmp_path)
    monkeypatch.setattr(dataset, "raw_episodes", lambda: iter(()))
    write_report({"empty": dataset}, tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "There are no episodes" in page and "observation:x" in page


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(reader_module, "PIECE_BYTES", 2**18)
    episode, peaks = observing({"x": np.zeros((1000, 50), np.float32)}), []
    for count in (100, 300):
        dataset = saved([episode] * count, tmp_path / str(count))
        tracemalloc.start()
        survey(dataset)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 10e6  # The data grows by 40 MB.


def test_a_failure_keeps_the_old_page_and_the_data(tmp_path):
    dataset, page = saved(support.counters(30, 30), tmp_path), tmp_path / "page.html"
    shard = sorted((tmp_path / "data").glob("episodes.tfrecord-*"))[-1]
    with pytest.raises(ValueError, match="one of the dataset's files"):
        write_report({"": dataset}, shard)
    page.write_text("old")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(rd.DataError):
        write_report({"": dataset}, page)
    assert page.read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "page.html"]


def test_dummies_come_last_in_every_part(tmp_path):
    names = ["dummy-10", "dummy-2", "velocity"]
    page = report([observing({name: np.arange(4.0) for name in names})], tmp_path)
    captions = [x.text_content() for x in page.iter("figcaption")][3:]
    last = ["observation:dummy-2", "observation:dummy-10"]
    assert captions[4:6] == captions[-2:] == last and len(captions) == 12
    assert [row[0].text_content() for row in page.findall(".//table")[-1].iter("tr")][-2:] == last


def test_several_datasets_are_compared_on_common_axes(tmp_path):
    sets = {
        "low": [observing({"x": np.arange(4.0), "dummy-0": np.arange(4.0)})],
        MARKUP: [observing({"x": np.arange(97.0, 101), "y": np.ones(4)})] * 2,
    }
    for name, episodes in sets.items():
        rd.save(episodes, tmp_path / name)
    paths = [str(tmp_path / name) for name in sets]
    assert main(["report", *paths, "--output", str(tmp_path / "page.html")]) == 0
    page = lxml.html.fromstring((tmp_path / "page.html").read_bytes())
    _, *rows = ([cell.text_content() for cell in row] for row in page.find(".//table").iter("tr"))
    assert [row[:4] for row in rows] == [
        [f"━ {paths[0]}", "1", "3", "3"],
        [f"━ {paths[1]}", "2", "6", "3"],
    ]
    shared = {x[0].text_content(): x for x in page.xpath("body/div/figure")}
    assert list(shared)[-2:] == ["observation:y", "observation:dummy-0"]
    assert [x.text for x in shared["observation:x"].iter("span")] == ["0", None, "100"]
    assert [x.get("d")[:5] for x in shared["observation:x"].iter("path")] == ["M0 10", "M970 "]
    assert [x.text for x in page.iter("summary")] == paths and not list(page.iter("script"))
