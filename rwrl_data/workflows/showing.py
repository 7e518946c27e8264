"""An episode as a video: its cameras side by side, its instruction, and a cursor on its actions."""

import functools
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.core.episode import Episode, encoded_episode_of, raw_episode
from rwrl_data.core.instructions import instructions_of
from rwrl_data.files.frames.encoding import checked_clip_path, write_clip
from rwrl_data.files.frames.frames import Frames
from rwrl_data.files.locations import PathLike
from rwrl_data.store.catalog import RawEpisode
from rwrl_data.store.layout import Leaf
from rwrl_data.support import nests
from rwrl_data.support.arguments import real_number
from rwrl_data.support.arrays import TEXT, Array
from rwrl_data.support.errors import printable
from rwrl_data.workflows.cameras import as_rgb, channels_last, is_picture

_CAMERA_HEIGHT, _CAMERAS_A_ROW, _LEAST_WIDTH = 320, 4, 640
_FONT_SIZE, _LINE, _MARGIN, _PLOT_HEIGHT = 15, 20, 8, 150
_TEXT_LINES, _MOST_CURVES, _USUAL_FPS = 2, 32, 20
_BACKGROUND, _INK, _FAINT = (24, 26, 30), (240, 240, 240), (160, 164, 172)
_COLOURS = ("#56b4e9", "#e69f00", "#00c28e", "#f0e442", "#cc79a7", "#ff7043", "#9fa8ff")


def show(episode: Episode, path: PathLike, *, fps: float | None = None) -> Path:
    """Writes a video of an episode, with a frame for each step.

    It has the cameras side by side, the instruction, and a cursor on the actions. Each dimension
    of the action is drawn over its own range.

    Args:
        episode: such as `episodes[3]` or `dataset[3]`.
        path: an .mp4 or a .gif file. One that is there is replaced.
        fps: steps a second. By default as the extra `timestamp` has them, or else 20.

    Returns:
        The absolute path. In a notebook, `IPython.display.Video(path, embed=True)` plays it.

    Raises:
        ImportError: an MP4 needs PyAV.

    Example:
        >>> rd.show(rd.Episodes.example()[0], "episode.gif").name
        'episode.gif'
    """
    if not isinstance(episode, Episode):
        raise TypeError(
            f"show takes one episode, such as episodes[0]; not a {type(episode).__name__}."
        )
    return show_stored(raw_episode(episode), path, fps)


def show_stored(episode: RawEpisode, path: PathLike, fps: float | None) -> Path:
    """`show` for an episode whose frames may be encoded. It decodes a few at a time."""
    rate = _rate_of(episode) if fps is None else real_number("fps", fps, 0.01, 1000)
    write_clip(path := checked_clip_path(path), _frames(episode), rate)
    return path


def _rate_of(episode: RawEpisode) -> float:
    times = episode[0].get(("extras", "timestamp"), np.zeros(0))
    step = np.median(np.diff(times.ravel())) if times.dtype.kind == "f" and times.size > 1 else 0
    return round(1 / step) if 0.002 < step <= 1 else _USUAL_FPS


def _frames(episode: RawEpisode) -> Iterator[Array]:
    from PIL import Image, ImageDraw

    leaves, entry = episode
    layout = encoded_episode_of(episode).layout()
    cameras = [leaf for leaf in layout.under("observation") if is_picture(leaf)]
    feeds = [_pictures(leaves[leaf.path]) for leaf in cameras]
    firsts = [next(feed) for feed in feeds]
    corners, width, top = _arranged([picture.width for picture in firsts])
    plot_top = top + (_TEXT_LINES + 1) * _LINE + 2 * _MARGIN
    box = _MARGIN, plot_top, width - _MARGIN, plot_top + _PLOT_HEIGHT
    xs = np.linspace(box[0], box[2], entry.length).tolist()
    backdrop = Image.new("RGB", (width, box[3] + _MARGIN), _BACKGROUND)
    actions = [
        leaves[x.path].reshape(entry.length, -1) for x in layout.under("action") if x.dtype != TEXT
    ]
    legend = _draw_actions(ImageDraw.Draw(backdrop), actions, xs, box)
    shown = itertools.chain([firsts], zip(*feeds, strict=True) if feeds else itertools.repeat(()))
    for step, (words, pictures) in enumerate(zip(instructions_of(episode), shown, strict=False)):
        frame = backdrop.copy()
        pen = ImageDraw.Draw(frame)
        for leaf, picture, corner in zip(cameras, pictures, corners, strict=True):
            frame.paste(picture, corner)
            _write(frame, _name_of(leaf), (corner[0] + 4, corner[1] + 4), picture.width - 8, _INK)
        _write(frame, words, (_MARGIN, top + _MARGIN), width - 2 * _MARGIN, _INK, _TEXT_LINES)
        status = (
            f"step {entry.first_step + step:,} of {entry.first_step + entry.length:,} · {legend}"
        )
        _write(frame, status, (_MARGIN, plot_top - _LINE - 4), width - 2 * _MARGIN, _FAINT)
        pen.line([(xs[step], box[1]), (xs[step], box[3])], _INK, 2)
        yield np.asarray(frame)


def _name_of(leaf: Leaf) -> str:
    return nests.path_name(leaf.path[1:]) or leaf.name


def _pictures(frames: Array | Frames) -> Iterator[Any]:
    """Pillow's images of one height. Pixels that aren't bytes span the episode's own range."""
    from PIL import Image

    black, white = 0.0, 255.0
    if frames.dtype != np.uint8:
        frames = np.asarray(frames)
        finite = frames[np.isfinite(frames)]
        black, white = float(finite.min(initial=0)), float(finite.max(initial=0))
    for piece in frames.in_pieces() if isinstance(frames, Frames) else [frames]:
        for pixels in channels_last(piece):
            height, width, _ = pixels.shape
            size = max(min(round(width * _CAMERA_HEIGHT / height), 4 * _CAMERA_HEIGHT), 16)
            kind = (
                Image.Resampling.NEAREST
                if 2 * height <= _CAMERA_HEIGHT
                else Image.Resampling.BILINEAR
            )
            yield Image.fromarray(as_rgb(pixels, black, white)).resize((size, _CAMERA_HEIGHT), kind)


def _arranged(widths: list[int]) -> tuple[list[tuple[int, int]], int, int]:
    """Each camera's top left corner, and the width and height of them all."""
    rows = [widths[at : at + _CAMERAS_A_ROW] for at in range(0, len(widths), _CAMERAS_A_ROW)]
    width = max([_LEAST_WIDTH, *map(sum, rows)])
    corners = [
        (left, number * _CAMERA_HEIGHT)
        for number, row in enumerate(rows)
        for left in itertools.accumulate(row[:-1], initial=(width - sum(row)) // 2)
    ]
    return corners, width, len(rows) * _CAMERA_HEIGHT


def _draw_actions(pen: Any, actions: list[Array], xs: list[float], box: tuple[int, ...]) -> str:
    """Returns the plot's legend."""
    columns = [column for leaf in actions for column in leaf.T]
    drawn = [
        np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in columns[:_MOST_CURVES]
    ]
    # A dimension that is all noise must not fill the plot.
    least = np.median([np.ptp(values) for values in drawn] or [0]) / 10 or 1e-30
    for values, colour in zip(drawn, itertools.cycle(_COLOURS)):
        heights = 0.5 + (values - values.min() - np.ptp(values) / 2) / max(np.ptp(values), least)
        pen.line(list(zip(xs, (box[3] - heights * _PLOT_HEIGHT).tolist(), strict=True)), colour, 2)
    first = f"the first {_MOST_CURVES} " * (len(columns) > _MOST_CURVES)
    return f"{first}actions, each over its own range"


def _write(
    frame: Any, text: str, corner: tuple[int, int], width: int, colour: Any, lines: int = 1
) -> None:
    label = _label(text, width, colour, lines)
    frame.paste(label, corner, label)


@functools.lru_cache(maxsize=32)
def _label(text: str, width: int, colour: Any, lines: int) -> Any:
    """The text, wrapped and cut to fit, with an outline that shows on any background."""
    import textwrap

    from PIL import Image, ImageDraw

    letters = max(math.floor(width / (0.56 * _FONT_SIZE)), 2)
    wrapped = textwrap.wrap(printable(text[:1000]), letters, max_lines=lines, placeholder="…")
    label = Image.new("RGBA", (width, lines * _LINE))
    for number, line in enumerate(wrapped):
        place = 1, number * _LINE
        ImageDraw.Draw(label).text(
            place, line, colour, _font(), stroke_width=1, stroke_fill=_BACKGROUND
        )
    return label


@functools.cache
def _font() -> Any:
    import matplotlib
    from PIL import ImageFont

    return ImageFont.truetype(f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf", _FONT_SIZE)
