"""Rebuilding a live MuJoCo model with edits to its XML."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from lxml import etree

from rwrl_data.environments.domain import Edit
from rwrl_data.environments.simulator import mujoco, suite

_STATISTICS = ("center", "extent", "meaninertia", "meanmass", "meansize")


class Rebuilder:
    """Compiles the edited XML with tiny textures, and copies all else into the live model.

    Drawing the textures would take far longer than the rest. This way the physics object, its
    indexers and its GL context also stay what they are.
    """

    def __init__(self, physics: Any, xml: bytes | str) -> None:
        self._live = physics.model.ptr
        self._xml = _with_tiny_textures(xml)
        self._assets = {name: _with_tiny_textures(x) for name, x in suite.common.ASSETS.items()}
        fields = (name for name in dir(self._live) if not name.startswith(("_", "tex_")))
        found = ((name, getattr(self._live, name)) for name in fields)
        self._arrays = [(name, x) for name, x in found if isinstance(x, np.ndarray) and x.size]

    def rebuild(self, edits: Iterable[Edit]) -> None:
        model = mujoco.MjModel.from_xml_string(edited(self._xml, edits), self._assets)
        for name, array in self._arrays:
            array[...] = getattr(model, name).reshape(array.shape)
        for name in _STATISTICS:
            setattr(self._live.stat, name, getattr(model.stat, name))


def edited(xml: bytes | str, edits: Iterable[Edit]) -> str:
    root = etree.fromstring(xml)
    for path, attribute, numbers in edits:
        elements = root.xpath(path)
        if not elements:
            raise RuntimeError(f"This dm_control's model has no {path}. Install dm-control 1.0.54.")
        for element in elements:
            element.set(attribute, " ".join(repr(float(number)) for number in numbers))
    text: str = etree.tostring(root, encoding="unicode")
    return text


def _with_tiny_textures(xml: bytes | str) -> bytes:
    root = etree.fromstring(xml)
    for texture in root.iter("texture"):
        texture.attrib.update({"width": "2", "height": "2"})
    content: bytes = etree.tostring(root)
    return content
