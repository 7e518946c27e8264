"""One self-contained HTML page about a dataset, or about several."""

import collections
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from rwrl_data.core.display import number, spread_table, table, text
from rwrl_data.files.atomic import atomic_file
from rwrl_data.files.tfrecord.shard_names import is_shard
from rwrl_data.formats.reader import Reader
from rwrl_data.formats.rwrl.manifest import MANIFEST
from rwrl_data.store.layout import Leaf
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted
from rwrl_data.support.workers import Workers
from rwrl_data.workflows.cameras import is_picture
from rwrl_data.workflows.report import charts
from rwrl_data.workflows.report.distributions import MOST_TEXTS, Histograms
from rwrl_data.workflows.report.survey import (
    MOST_FRAMES,
    MOST_PIXELS,
    MOST_POINTS,
    Survey,
    dimension_name,
    in_reading_order,
    survey,
)

_MOST_ROWS, _MOST_STANDOUTS, _TEXTS_SHOWN = 500, 100, 10
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1200px;
  margin: 24px auto; padding: 0 16px; overflow-wrap: anywhere }
h1 { font-size: 22px } h2 { font-size: 18px; margin-top: 32px } h3 { font-size: 14px }
table { border-collapse: collapse; margin: 12px 0; font-size: 14px }
td, th { padding: 3px 20px 3px 0; border-bottom: 1px solid #dde; min-width: 5em }
.grid { display: grid; gap: 8px; grid-template-columns: repeat(auto-fill, minmax(220px, 1fr)) }
.large { grid-template-columns: repeat(auto-fill, minmax(340px, 1fr)) }
.large svg { height: 110px }
.scrolls { overflow-x: auto } .scrolls td:first-child { min-width: 16em }
.scrolls td + td, .scrolls th + th { text-align: right; white-space: nowrap }
p.warning { color: #b00020 } summary { cursor: pointer; font-weight: 600; padding: 6px 0 }
.frames { grid-template-columns: repeat(auto-fill, minmax(135px, 1fr)) }
"""
_HEADINGS = "dataset", "episodes", "transitions", "mean return", "sd", "lowest", "highest"


def write_report(
    datasets: Mapping[str, Reader], path: str | os.PathLike[str], workers: Workers = None
) -> None:
    """Reads each dataset twice, and replaces `path` with the page. The keys are their titles."""
    if len(datasets) > len(charts.COLOURS):
        raise ValueError(f"A report compares at most {len(charts.COLOURS)} datasets.")
    target = Path(path).expanduser().resolve()
    files = (file for dataset in datasets.values() for file in dataset.files)
    is_data = target.name == MANIFEST or is_shard(target.name)
    if is_data or any(Path(str(file)).resolve() == target for file in files):
        raise ValueError(f"{target} is one of the dataset's files. Name another for the report.")
    # Opened first, so that a bad path fails before the long read.
    with atomic_file(target) as file:
        for part in _page(datasets, workers):
            file.write(f"{part}\n".encode())


def _page(datasets: Mapping[str, Reader], workers: Workers) -> Iterator[str]:
    surveys = {title: survey(dataset, workers) for title, dataset in datasets.items()}
    is_single = len(datasets) == 1
    heading = next(iter(datasets)) if is_single else f"{len(datasets)} datasets"
    yield '<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
    yield '<meta name="viewport" content="width=device-width, initial-scale=1">'
    yield f"<title>{text(heading)}</title><style>{charts.STYLE}{_STYLE}</style></head><body>"
    yield f"<h1>{text(heading, 1000)}</h1>"
    if is_single:
        yield from _one_dataset(datasets[heading], surveys[heading])
    else:
        yield from comparison(surveys)
        yield "<h2>Each dataset</h2>"
        for title, dataset in datasets.items():
            yield f"<details><summary>{text(title, 1000)}</summary>"
            yield from _one_dataset(dataset, surveys[title])
            yield "</details>"
    yield "</body></html>"


def _one_dataset(dataset: Reader, found: Survey) -> Iterator[str]:
    yield f"<p>{text(_sizes(dataset, found))}</p>"
    yield from (f'<p class="warning">{text(x, 1000)}</p>' for x in dataset.request.warnings)
    if len(found.lengths):
        yield from _standouts(found)
        yield from _episodes(found)
        yield from _distributions(found)
        yield from _trajectories(found)
        if omissions := [f"<li>{text(line, 500)}</li>" for line in _omissions(found)]:
            yield f"<h2>Left out</h2><ul>{''.join(omissions)}</ul>"
    else:
        yield "<p>There are no episodes to draw.</p>"
    leaves = [(leaf.name, leaf.describe()) for leaf in in_reading_order(dataset.layout.leaves)]
    yield "<h2>Spec</h2>" + table(("leaf", "one step"), leaves, most=_MOST_ROWS)
    if items := list(dataset.metadata.items()):
        yield "<h2>Metadata</h2>" + table(("key", "value"), items, most=_MOST_ROWS)


def _sizes(dataset: Reader, found: Survey) -> str:
    endings = ", ".join(f"{n:,} {x}" for x, n in collections.Counter(found.endings).items())
    megabytes = sum(file.size() for file in dataset.files) / 1e6
    return (
        f"{counted(len(found.lengths), 'episode')}{f' ({endings})' if endings else ''}, "
        f"{counted(found.transitions, 'transition')}. Format {dataset.title}, "
        f"{counted(len(dataset.files), 'file')}, {megabytes:,.2f} MB."
    )


def _standouts(found: Survey) -> Iterator[str]:
    general, by_episode = found.standouts
    yield "<h2>Episodes that stand out</h2>"
    yield from (f'<p class="warning">{text(sentence, 1000)}</p>' for sentence in general)
    if not by_episode:
        yield f"<p>{'No single episode does.' if general else 'None does.'}</p>"
        return
    rows = [(n, f"{found.lengths[n]:,}", x) for n, phrases in by_episode.items() for x in phrases]
    yield f"<p>{len(by_episode):,} of {len(found.lengths):,}. To watch one: "
    yield f"<code>rwrl-data show PATH --episode {rows[0][0]}</code></p>"
    yield table(("episode", "steps", "why"), rows, most=_MOST_STANDOUTS)


def _episodes(found: Survey) -> Iterator[str]:
    yield "<h2>Returns and lengths</h2>"
    yield spread_table({"return": found.returns, "length": found.lengths})
    count = len(found.returns)
    shown = np.linspace(0, count - 1, min(count, MOST_POINTS)).round().astype(np.int64)
    figures = (
        charts.histogram("return", Histograms.of(found.returns)),
        charts.curves("return by episode", [(shown, found.returns[shown])], "episode"),
        charts.histogram("length", Histograms.of(found.lengths)),
    )
    yield charts.grid(figures, "large")


def _distributions(found: Survey) -> Iterator[str]:
    yield "<h2>Distributions</h2><p>Over every step of every episode.</p>"
    yield charts.grid(charts.histogram(title, *each) for title, each in found.dimensions().items())
    for leaf, texts in found.texts.items():
        rows = [(words, f"{count:,}") for words, count in texts.counts.most_common()]
        yield table((leaf.name, "count"), rows, most=_TEXTS_SHOWN)


def _trajectories(found: Survey) -> Iterator[str]:
    yield "<h2>Sample trajectories</h2>"
    for each, colour in zip(found.trajectories, charts.COLOURS, strict=False):
        yield (
            f'<p><b style="color:{colour}">━ Episode {each.index}</b> ({each.label}): return '
            f"{number(found.returns[each.index])}, {counted(each.entry.length, 'step')}, "
            f"{each.entry.ending.value}. {text(each.entry.info or '')}</p>"
        )
    figures = []
    for leaf, count in found.curves.items():
        thinned = [each.leaves[leaf] for each in found.trajectories]
        for column in range(count):
            series = [(steps, values[:, column]) for steps, values in thinned]
            figures.append(charts.curves(dimension_name(leaf, column), series, "step"))
    yield charts.grid(figures, "large")
    for leaf in found.strips:
        for each in found.trajectories:
            yield f"<h3>{text(leaf.name)}, episode {each.index} ({each.label})</h3>"
            frames = [(f"step {t:,}", value) for t, value in zip(*each.leaves[leaf], strict=True)]
            if is_picture(leaf):
                low, high = _black_and_white(leaf, found.histograms[leaf])
                figures = [charts.picture(step, pixels, low, high) for step, pixels in frames]
            else:
                figures = [charts.quotation(step, " | ".join(words)) for step, words in frames]
            yield charts.grid(figures, "frames")


def _omissions(found: Survey) -> Iterator[str]:
    if len(found.returns) > MOST_POINTS:
        yield f"'Return by episode' shows {MOST_POINTS} evenly spaced episodes."
    for leaf, each in found.histograms.items():
        if len(each.low) < leaf.width:
            yield f"{leaf.name}: its {leaf.width:,} dimensions are pooled in one histogram."
    for leaf in found.sampled:
        yield f"{leaf.name}: its histogram is of some pixels of {MOST_FRAMES} frames an episode."
    for leaf, texts in found.texts.items():
        if texts.others:
            yield (
                f"{leaf.name}: only the first {MOST_TEXTS:,} distinct texts are counted, "
                f"which leaves out {counted(texts.others, 'value')}."
            )
    if others := len(found.returns) - len(found.trajectories):
        yield f"The trajectories leave out {counted(others, 'episode')}."
    if any(each.entry.length >= MOST_POINTS for each in found.trajectories):
        yield f"A curve shows {MOST_POINTS} evenly spaced steps, so it may miss a spike."
    for leaf in [*found.histograms, *found.texts]:
        drawn = found.curves.get(leaf, 0)
        if leaf in found.strips:
            detail = f", {MOST_PIXELS} pixels a side and 3 channels" * is_picture(leaf)
            yield f"{leaf.name}: a trajectory shows at most {MOST_FRAMES} steps{detail}."
        elif not drawn:
            yield f"{leaf.name} is not among the trajectories."
        elif drawn < leaf.width:
            yield f"{leaf.name}: trajectories show the first {drawn} of {leaf.width:,} dimensions."


def _black_and_white(leaf: Leaf, histograms: Histograms) -> tuple[float, float]:
    """The range in the whole dataset, so that frames compare and dim ones show."""
    low, high = histograms.low[0], histograms.high[0]
    if low < high:
        return low, high
    return 0, 255 if leaf.dtype == np.uint8 else 1


def comparison(surveys: Mapping[str, Survey]) -> Iterator[str]:
    heading = "".join(f'<th align="left">{name}</th>' for name in _HEADINGS)
    rows = "".join(map(_row, surveys, surveys.values(), charts.COLOURS))
    yield f'<div class="scrolls"><table><tr>{heading}</tr>{rows}</table></div>'
    yield "<h2>Returns and lengths</h2><p>Each histogram is scaled to the chart's height.</p>"
    returns = _in_common_bins([found.returns for found in surveys.values()])
    lengths = _in_common_bins([found.lengths for found in surveys.values()])
    figures = charts.overlaid("return", returns), charts.overlaid("length", lengths)
    yield charts.grid(figures, "large")
    yield "<h2>Distributions</h2><p>Over every step of every episode.</p>"
    dimensions = [found.dimensions() for found in surveys.values()]
    leaves = {
        title: leaf
        for found in surveys.values()
        for leaf in found.histograms
        for title in found.dimensions([leaf])
    }
    order = {leaf: n for n, leaf in enumerate(in_reading_order(dict.fromkeys(leaves.values())))}
    titles = sorted(leaves, key=lambda title: order[leaves[title]])
    yield charts.grid(charts.overlaid(x, [own.get(x) for own in dimensions]) for x in titles)


def _in_common_bins(vectors: list[Array]) -> list[tuple[Histograms, int]]:
    every = np.concatenate(vectors)
    return [(Histograms.of(values, among=every), 0) for values in vectors]


def _row(title: str, found: Survey, colour: str) -> str:
    returns = found.returns[np.isfinite(found.returns)]
    figures = [""] * 4
    if len(returns):
        figures = list(map(number, (returns.mean(), returns.std(), returns.min(), returns.max())))
    cells = f"{len(found.returns):,}", f"{found.transitions:,}", *figures
    name = f'<td><b style="color:{colour}">━</b> {text(title, 1000)}</td>'
    return f"<tr>{name}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
