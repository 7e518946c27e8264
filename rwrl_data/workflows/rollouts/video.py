"""An episode as a GIF or an MP4, at the environment's own speed."""

from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.environments.gym.from_gymnasium import FromGymnasium
from rwrl_data.files.frames.encoding import write_clip
from rwrl_data.support.arrays import Array

_MOST_FRAMES_A_SECOND = 25


class Video:
    """Collects an episode's frames, skipping states to stay near 25 frames a second."""

    def __init__(self, environment: Any, path: Path) -> None:
        self._environment, self._path = environment, path
        if isinstance(environment, FromGymnasium) and environment.env.render_mode == "rgb_array":
            rate = environment.env.metadata.get("render_fps") or _MOST_FRAMES_A_SECOND
        elif hasattr(environment, "physics"):
            rate = 1 / environment.control_timestep()
        else:
            raise ValueError(
                "video= needs an environment with dm_control's physics, or a Gymnasium one that "
                "was made with render_mode='rgb_array'."
            )
        self._stride = max(round(rate / _MOST_FRAMES_A_SECOND), 1)
        self._rate, self._states = rate / self._stride, 0
        self._frames: list[Array] = []

    def capture(self) -> None:
        """Called in every state of the episode."""
        if self._states % self._stride == 0:
            self._frames.append(np.array(self._render()))
        self._states += 1

    def write(self) -> None:
        write_clip(self._path, self._frames, self._rate)

    def _render(self) -> Any:
        if isinstance(self._environment, FromGymnasium):
            return self._environment.env.render()
        from rwrl_data.environments.simulator import render

        return render(self._environment.physics)
