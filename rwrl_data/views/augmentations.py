"""Pairs and augmentations, for learning from pixels."""

from collections.abc import Sequence
from typing import Any

from rwrl_data.core.samples import Pair
from rwrl_data.store.layout import Leaf, Names
from rwrl_data.transforms.images import Patch, Scale, Shift
from rwrl_data.transforms.transform import Pairing
from rwrl_data.views.view import View, checked_view, example_batch, record_of, transformed


def paired(view: View[Any]) -> View[Pair]:
    """Each of the view's samples, and a second one that is drawn uniformly.

    Args:
        view: any view.

    Returns:
        A `View` of `Pair`s, as long as `view`.

    Raises:
        ValueError: `view` has a patch of `distracted`, which the two would not share.

    Example:
        >>> first, second = rd.paired(rd.transitions(rd.Episodes.example())).sample(16, rng=0)
        >>> first.reward.shape, second.reward.shape
        ((16,), (16,))
    """
    record = record_of(view)
    if any(isinstance(transform, Patch) for transform in record.transforms):
        raise ValueError("Pair first, so that both get one patch: distracted(paired(view), ...).")
    return transformed(view, Pairing(among=record.chosen_keys))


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
    return transformed(view, Scale(_leaves_of(view)))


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
    or a window, its goals and its pair.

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
    patched = transformed(view, patch)
    example_batch(patched)  # So that a patch that doesn't fit is refused now.
    return patched


def random_shift(
    view: View[Any], pad: int = 4, *, keys: Names | None = None, axes: tuple[int, int] | None = None
) -> View[Any]:
    """The view with each image padded by its edge and cropped back at random, as in DrQ-v2.

    Each row draws an offset for its observation, its next observation and each goal. The frames of
    a stack and the steps of a window share theirs.

    Args:
        view: of transitions, windows or pairs.
        pad: an image moves by at most so many pixels, in each direction.
        keys: the leaves to change. By default the uint8 images, or else those of three axes.
        axes: those of height and width, from the end. By default (-3, -2), and for an image
            of two axes (-2, -1), which channel-first images also need.

    Returns:
        A `View` of the same samples. The stored frames stay as they are.

    Raises:
        TypeError: `view` is of another kind, or is flat.
        ValueError: there is no such image, or `axes` are not two neighbours among its axes.

    Example:
        >>> pixels = np.full((3, 8, 8, 3), 255, np.uint8)
        >>> episode = rd.Episode({"pixels": pixels}, [0, 1], [0, 0], [1, 1])
        >>> frames = rd.Episodes.from_episodes([episode])
        >>> view = rd.random_shift(rd.transitions(frames, frame_stack=3), pad=2)
        >>> view.sample(16, rng=0).observation["pixels"].shape
        (16, 3, 8, 8, 3)
    """
    return transformed(view, Shift(_leaves_of(view), pad, keys, axes))


def _leaves_of(view: View[Any]) -> Sequence[Leaf]:
    if (spec := checked_view(view)._sample_spec) and not spec.flat:
        return spec.leaves
    raise TypeError(f"Expected transitions or windows with flat=False, not {view!r}.")
