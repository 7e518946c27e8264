"""dm_control, imported quietly."""

import importlib
import os
import sys
import warnings
from typing import Any

from rwrl_data.support.arrays import Array

# It tries GLFW, EGL and OSMesa in turn, unless MUJOCO_GL names one. GLFW warns if there is no
# display, though the next may work and most runs render nothing.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", module="glfw")
    import mujoco

    try:
        from dm_control import _render, suite
    except ModuleNotFoundError as error:
        raise ImportError(
            "The environments need dm_control. Install it with: pip install --no-deps dm-control\n"
            "(From Python 3.13 on, pip can't do so by itself: dm_control asks for labmaze, which "
            "has no wheel there, and which these tasks don't use.)"
        ) from error
    from dm_control.rl.control import PhysicsError

__all__ = ["PhysicsError", "mujoco", "render", "suite"]


def render(physics: Any) -> Array:
    """An RGB frame from the model's first camera."""
    has_display = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    is_headless = sys.platform == "linux" and not has_display
    try:
        # dm_control takes GLFW even where that can't open a window.
        if is_headless and _render.BACKEND == "glfw" and "MUJOCO_GL" not in os.environ:
            egl = importlib.import_module("dm_control._render.pyopengl.egl_renderer")
            _render.BACKEND, _render.Renderer = "egl", egl.EGLContext
        frame: Array = physics.render(camera_id=0 if physics.model.ncam else -1)
    except (ImportError, AttributeError, RuntimeError, mujoco.FatalError) as error:
        raise RuntimeError(
            f"MuJoCo can't render here ({error}). Install EGL (Debian's libegl1 and "
            "libgl1-mesa-dri), or set MUJOCO_GL to a back end that you have before Python starts."
        ) from error
    return frame.copy()  # dm_control's is flipped by a negative stride.
