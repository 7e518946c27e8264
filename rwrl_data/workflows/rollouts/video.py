"""An episode as a GIF or an MP4, at the environment's own speed."""

from pathlib import Path
from typing import Any

import numpy as np

from rwrl_data.environments.gym.from_gymnasium import FromGymnasium
from rwrl_data.files.atomic import atomic_file
from rwrl_data.files.locations import PathLike
from rwrl_data.support.arrays import Array

_MOST_FRAMES_A_SECOND = 25


def checked_video_path(path: PathLike) -> Path:
    """Checks the suffix and the encoder, and makes the folder, before any episode is played."""
    path = Path(path).expanduser().absolute()
    if path.suffix.lower() not in (".gif", ".mp4"):
        raise ValueError(f"video must be the path of a .gif or an .mp4 file, not {str(path)!r}.")
    if path.suffix.lower() == ".mp4":
        _import_av()
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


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
        with atomic_file(self._path) as file:
            (self._write_gif if self._path.suffix.lower() == ".gif" else self._write_mp4)(file)

    def _render(self) -> Any:
        if isinstance(self._environment, FromGymnasium):
            return self._environment.env.render()
        from rwrl_data.environments.simulator import render

        return render(self._environment.physics)

    def _write_gif(self, file: Any) -> None:
        from PIL import Image

        first, *rest = map(Image.fromarray, self._frames)
        first.save(
            file, "GIF", save_all=True, append_images=rest, duration=1000 / self._rate, loop=0
        )

    def _write_mp4(self, file: Any) -> None:
        av = _import_av()
        height, width = (size - size % 2 for size in self._frames[0].shape[:2])  # As H.264 needs.
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream("libx264", rate=max(round(self._rate), 1))
            stream.height, stream.width, stream.pix_fmt = height, width, "yuv420p"
            for frame in self._frames:
                cropped = np.ascontiguousarray(frame[:height, :width])
                container.mux(stream.encode(av.VideoFrame.from_ndarray(cropped, format="rgb24")))
            container.mux(stream.encode())


def _import_av() -> Any:
    try:
        import av
    except ModuleNotFoundError as error:
        raise ImportError("An MP4 needs PyAV: pip install av. A GIF needs nothing.") from error
    return av
