"""Views on views, for learning from pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rwrl_data.core.samples import Pair
from rwrl_data.store.layout import Leaf, Names
from rwrl_data.support import nests
from rwrl_data.transforms.images import Patch, Scale
from rwrl_data.views.view import Transformed, View, checked_view


def paired(view: View[Any]) -> View[Pair]:
    """Each of the view's samples, and a second one that is drawn uniformly.

    Args:
        view: any view.

    Returns:
        A `View` of `Pair`s, as long as `view`.

    Raises:
        ValueError: `view` has a patch of `distracted`, which the two would not share.

    Example:
        >>> episode = rd.Episode(np.arange(5.0), [0, 1, 0, 1], [1, 2, 4, 8], np.ones(4))
        >>> episodes = rd.Episodes.from_episodes([episode, episode])
        >>> first, second = rd.paired(rd.transitions(episodes)).sample(16, rng=0)
        >>> first.reward.shape, second.reward.shape
        ((16,), (16,))
    """
    inner = checked_view(view)
    while isinstance(inner, Transformed):
        if isinstance(inner.transform, Patch):
            raise ValueError(
                "Pair first, so that both get one patch: distracted(paired(view), ...)."
            )
        inner = inner.inner
    return Transformed(view, _DrawSecond(view), {"paired": True})


def scaled(view: View[Any]) -> View[Any]:
    """The view with its uint8 images as float32 within [0, 1].

    Args:
        view: of transitions, windows or pairs, with `flat=False`.

    Returns:
        A `View` of the same samples. Leaves that are no images stay as they are.

    Raises:
        TypeError: `view` is of another kind.

    Example:
        >>> pixels = np.full((3, 8, 8, 3), 255, np.uint8)
        >>> episode = rd.Episode({"pixels": pixels}, [0, 1], [0, 0], [1, 1])
        >>> frames = rd.Episodes.from_episodes([episode])
        >>> float(rd.scaled(rd.transitions(frames))[0].observation["pixels"].max())
        1.0
    """
    return Transformed(view, Scale(_leaves_of(view)), {"scaled": True})


def distracted(
    view: View[Any],
    size: int,
    value: Any,
    *,
    position: tuple[int, int] | None = None,
    keys: Names | None = None,
    axes: tuple[int, int] | None = None,
) -> View[Any]:
    """The view with a square patch on its images.

    A row's patch is in one place on its observation, its next observation, all frames of a stack
    or a window, and its pair.

    Args:
        view: of transitions, windows or pairs.
        size: the patch's side, in pixels.
        value: a number, or one for each channel.
        position: the (row, column) of its top left corner. By default each row draws one.
        keys: the leaves to change. By default the uint8 images, or else those of three axes.
        axes: those of height and width, from the end. By default (-3, -2), and for an image
            of two axes (-2, -1), which channel-first images also need.

    Returns:
        A `View` of the same samples. The stored frames stay as they are.

    Raises:
        TypeError: `view` is of another kind, or is flat.
        ValueError: there is no such image, or the patch or its value doesn't fit it.

    Example:
        >>> pixels = np.full((3, 8, 8, 3), 255, np.uint8)
        >>> episode = rd.Episode({"pixels": pixels}, [0, 1], [0, 0], [1, 1])
        >>> frames = rd.Episodes.from_episodes([episode])
        >>> view = rd.distracted(rd.transitions(frames), size=2, value=0, position=(0, 0))
        >>> view[0].observation["pixels"][0, :4, 0].tolist()
        [0, 0, 255, 255]
    """
    patch = Patch(_leaves_of(view), size, value, position, keys, axes)
    patched = Transformed(view, patch, {"distracted": patch.description})
    patched.read(np.empty(0, np.int64))  # So that a patch that doesn't fit is refused now.
    return patched


class _DrawSecond:
    def __init__(self, view: View[Any]) -> None:
        self._view = view

    def __call__(self, batch: Any, rng: np.random.Generator) -> Pair:
        size = nests.num_rows(batch)
        return Pair(batch, self._view.sample(size, rng=rng) if size else batch)


def _leaves_of(view: View[Any]) -> Sequence[Leaf]:
    if leaves := checked_view(view)._observed_leaves:
        return leaves
    raise TypeError(f"Expected transitions or windows with flat=False, not {view!r}.")
