"""dm_control's `physics.step`, with what it looks up at every call looked up once."""

from typing import Any

from rwrl_data.environments.simulator import PhysicsError, mujoco
from rwrl_data.support.arrays import Array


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
