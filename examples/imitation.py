"""Trains one chunked policy from pixels on two robots' data: a LeRobot set and an RLDS set.

    python examples/imitation.py [LEROBOT RLDS] [--folder imitation] [--steps 600]

It needs PyTorch and the extra `lerobot`. Without paths it records two toy robots. Run it again with
more --steps, and it goes on from its checkpoint.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tree
from torch import nn

import rwrl_data as rd

SIZE, HORIZON, WIDTH, BATCH_SIZE = (64, 64), 8, 48, 64  # WIDTH fits either robot's action.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def common(batch: rd.Chunk) -> dict[str, np.ndarray]:
    """The same sample for any robot: its first camera, and its actions padded with a mask."""
    image = next(x for x in tree.flatten(batch.observation) if x.ndim == 4)
    action = np.dstack([x.reshape(*batch.mask.shape, -1) for x in tree.flatten(batch.action)])
    mask = batch.mask[..., None] & (np.arange(WIDTH) < action.shape[-1])
    padded = np.pad(action, [(0, 0), (0, 0), (0, WIDTH - action.shape[-1])])
    return {"image": image, "action": padded, "mask": mask}


def views(path: Path, cache: Path, **options: Any) -> list[rd.View]:
    """A robot's training and validation samples, with its actions within [-1, 1]."""
    parts = rd.load(path, images="jpeg", image_size=SIZE, cache=cache, **options).split(0.1)
    normalizer = rd.Normalizer.fit(parts[0], fields="action", method="quantile", clip=True)
    return [rd.chunks(part, HORIZON).map(normalizer).map(common) for part in parts]


def load(lerobot: Path, rlds: Path, cache: Path) -> tuple[rd.Loader, list[list[rd.View]]]:
    robots = [views(lerobot, cache), views(rlds, cache, last_step="keep")]
    mixture = rd.mix([x for x, _ in robots], [1, 1], BATCH_SIZE, label="robot", shard="auto")
    return mixture.to_torch(DEVICE), robots


class Policy(nn.Module):
    """Finds keypoints in the image, and maps them and the robot's number to a chunk of actions."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(nn.Conv2d(3, 32, 5, 2, 2), nn.GroupNorm(4, 32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2, 1), nn.GroupNorm(4, 64), nn.ReLU()),
            nn.Conv2d(64, 16, 3, 1, 1),
        )
        self.head = nn.Sequential(
            *(nn.Linear(2 * 16 + 2, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()),
            nn.Linear(256, HORIZON * WIDTH),
        )
        sides = (torch.linspace(-1, 1, side // 4) for side in SIZE)
        self.register_buffer("grid", torch.cartesian_prod(*sides))

    def forward(self, image: torch.Tensor, robot: torch.Tensor) -> torch.Tensor:
        heat = self.features(image.permute(0, 3, 1, 2) / 255).flatten(2).softmax(-1)
        inputs = (heat @ self.grid).flatten(1), nn.functional.one_hot(robot, 2)
        return self.head(torch.cat(inputs, 1)).reshape(-1, HORIZON, WIDTH)


def train(policy: Policy, loader: Any, steps: int, checkpoint: Path) -> None:
    optimizer, done = torch.optim.Adam(policy.parameters(), 2e-3), 0
    parts = {"policy": policy, "optimizer": optimizer, "loader": loader}
    if checkpoint.exists():
        saved = torch.load(checkpoint, DEVICE, weights_only=True)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        print(f"Going on from step {(done := saved['step'])}")
    began, waited = time.perf_counter(), 0.0
    for step in range(done + 1, steps + 1):
        asked, batch = time.perf_counter(), next(loader)
        waited += time.perf_counter() - asked
        predicted = policy(batch["image"], batch["robot"])
        loss = (predicted - batch["action"])[batch["mask"]].square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 100 == 0 or step == steps:
            states = {name: part.state_dict() for name, part in parts.items()}
            torch.save({**states, "step": step}, partial := checkpoint.with_suffix(".partial"))
            partial.replace(checkpoint)
            share = waited / (time.perf_counter() - began)
            print(f"Step {step}: loss {loss.item():.4f}, waited for data {share:.1%} of the time")


@torch.no_grad()
def validate(policy: Policy, robot: int, view: rd.View) -> None:
    parts = []
    for batch in rd.batches(view, 256, shuffle=False, epochs=1).to_torch(DEVICE):
        robots = torch.full([len(batch["image"])], robot, device=DEVICE)
        parts.append((policy(batch["image"], robots), batch["action"], batch["mask"]))
    predicted, action, mask = map(torch.cat, zip(*parts, strict=True))
    mean = (action * mask).sum((0, 1)) / mask.sum((0, 1)).clamp(min=1)
    error, baseline = ((x - action)[mask].square().mean() for x in (predicted, mean))
    print(f"Robot {robot}: validation error {error:.4f}; predicting the mean {baseline:.4f}")


def reaching(camera: str, has_gripper: bool, unit: float, seed: int) -> Iterator[rd.Episode]:
    """A red hand moves to a green goal, where a gripper closes."""
    rng, pixels = np.random.default_rng(seed), np.dstack(np.indices(SIZE))
    for _ in range(150):
        start, goal = rng.uniform(6, 58, (2, 2))
        hand = goal + (start - goal) * 0.85 ** np.arange(21)[:, None]
        images = np.full((20, *SIZE, 3), 40, np.uint8)
        images[:, np.linalg.norm(pixels - goal, axis=-1) < 5, 1] = 220
        images[np.linalg.norm(pixels - hand[:-1, None, None], axis=-1) < 3.5, 0] = 240
        is_closed = np.linalg.norm(hand[1:] - goal, axis=1) < 3
        action = np.c_[unit * np.diff(hand, axis=0), is_closed][:, : 2 + has_gripper]
        yield rd.Episode(
            {camera: images},
            action.astype(np.float32),
            reward=np.zeros(20),
            discount=np.ones(20),
            extras={"task": np.full(20, "reach the green goal")},
            has_final_observation=False,
        )


def record(folder: Path) -> list[Path]:
    lerobot, rlds = folder / "arm", folder / "slider"
    if not rlds.exists():
        rd.save(reaching("top", True, 1, 0), lerobot, format="lerobot", fps=10, overwrite=True)
        rd.save(reaching("image", False, 0.01, 1), rlds, format="rlds")
    return [lerobot, rlds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("paths", nargs="*", type=Path, help="a LeRobot and an RLDS folder")
    parser.add_argument("--folder", type=Path, default="imitation", help="for all that is written")
    parser.add_argument("--steps", type=int, default=600, help="in all")
    parser.add_argument("--seed", type=int, default=0, help="of the policy")
    arguments = parser.parse_args()
    if len(arguments.paths) not in (0, 2):
        parser.error("give a LeRobot folder and an RLDS folder, or neither")
    torch.manual_seed(arguments.seed)
    folder, policy = arguments.folder, Policy().to(DEVICE)
    loader, robots = load(*(arguments.paths or record(folder)), folder / "cache")
    train(policy, loader, arguments.steps, folder / "checkpoint.pt")
    for number, (_, validation) in enumerate(robots):
        validate(policy, number, validation)


if __name__ == "__main__":
    main()
