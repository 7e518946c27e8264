"""Working on a live MuJoCo model: rebuilding it with edits to its XML, and stepping it fast."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from lxml import etree

from rwrl_data.environments.domain import Edit
from rwrl_data.environments.simulator import PhysicsError, mujoco, suite
from rwrl_data.support.arrays import Array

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
    return etree.tostring(root, encoding="unicode")


def _with_tiny_textures(xml: bytes | str) -> bytes:
    root = etree.fromstring(xml)
    for texture in root.iter("texture"):
        texture.attrib.update({"width": "2", "height": "2"})
    return etree.tostring(root)


class Stepper:
    """Valid until the physics is reloaded, so one is made at each reset."""

    def __init__(self, physics: Any, sub_steps: int) -> None:
        self._model, self._data, self._sub_steps = physics.model.ptr, physics.data.ptr, sub_steps
        self._control, self._warnings = self._data.ctrl, self._data.warning.number
        self._can_split = self._model.opt.integrator != int(mujoco.mjtIntegrator.mjINT_RK4)

    def step(self, control: Array) -> None:
        model, data, before = self._model, self._data, self._warnings.tobytes()
        self._control[:] = control
        # A step's first half ends the step before, so that observations are current.
        if self._can_split:
            mujoco.mj_step2(model, data)
        if self._sub_steps > self._can_split:
            mujoco.mj_step(model, data, self._sub_steps - self._can_split)
        mujoco.mj_step1(model, data)
        if self._warnings.tobytes() != before:
            raised = [
                k for k, n in zip(mujoco.mjtWarning.__members__, self._warnings, strict=False) if n
            ]
            raise PhysicsError(f"The physics state is invalid. MuJoCo warns: {', '.join(raised)}.")
