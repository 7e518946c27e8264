"""dm_control, imported quietly."""

import warnings

# It tries GLFW, EGL and OSMesa in turn, unless MUJOCO_GL names one. GLFW warns if there is no
# display, though the next may work and most runs render nothing.
with warnings.catch_warnings():
    warnings.filterwarnings("ignore", module="glfw")
    import mujoco
    from dm_control import suite
    from dm_control.rl.control import PhysicsError

__all__ = ["PhysicsError", "mujoco", "suite"]
