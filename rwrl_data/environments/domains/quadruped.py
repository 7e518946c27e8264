"""A four-legged robot."""

import contextlib
import itertools
import math
from typing import Any

import numpy as np

from rwrl_data.environments.domain import (
    Domain,
    Edit,
    Parameter,
    above,
    below,
    default,
    friction,
    named,
    setting,
)

_LEGS = {"tfl_f": "front_left", "tfr_f": "front_right", "tbl_f": "back_left", "tbr_f": "back_right"}


def _start_upright(physics: Any, random: np.random.RandomState) -> None:
    from rwrl_data.environments.simulator import PhysicsError

    heading = random.uniform(0, 2 * np.pi)
    # The toes graze the floor at 0.52, so the last bit counts; NumPy's varies with its release.
    orientation = math.cos(heading / 2), 0, 0, math.sin(heading / 2)
    for height in itertools.accumulate(itertools.repeat(0.01), initial=0.0):
        # Deep in the floor, there may be more contacts than MuJoCo has room for.
        with contextlib.suppress(PhysicsError), physics.reset_context():
            physics.data.qpos[:7] = 0, 0, height, *orientation
        if physics.data.ncon == 0:
            return
        if height > 100:
            raise ValueError("The quadruped touches something at every height; check perturb_spec.")


def _shin_length(v: float) -> list[Edit]:
    ankles = named("body", *(f"ankle_{leg}" for leg in _LEGS.values()))
    return [
        Edit(default("knee", "geom"), "fromto", [0, 0, 0, v, 0, -v]),
        Edit(ankles, "pos", [v, 0, -v]),
    ]


def _contact_friction(v: float) -> list[Edit]:
    return [Edit(default("toe", "geom"), "friction", [v]), friction(named("geom", "floor"), v)]


def _safety_variables(physics: Any) -> dict[str, Any]:
    sensors = physics.named.data.sensordata
    return {
        "joint_pos": physics.data.qpos[7:].copy(),  # After the free joint, all are hinges.
        "joint_vels": np.abs(physics.data.qvel[6:]),
        "z_up": physics.torso_upright(),
        **{name: np.linalg.norm(sensors[f"force_toe_{leg}"]) for name, leg in _LEGS.items()},
    }


DOMAIN = Domain(
    name="quadruped",
    tasks=("walk", "run"),
    logged_name="RealWorldMove",
    time_limit=20,
    model=lambda module, task: module.make_model(floor_size=100 if task == "run" else 10),
    parameters={
        "shin_length": Parameter(0.25, 0.25, 2, 0.1, _shin_length),
        "torso_density": Parameter(
            1000, 500, 10_000, 500, setting(named("geom", "torso"), "density")
        ),
        "joint_damping": Parameter(30, 10, 150, 10, setting(default("body", "joint"), "damping")),
        "contact_friction": Parameter(1.5, 0.1, 4.5, 0.5, _contact_friction),
    },
    combined=("shin_length", [(0.25, 0.3), (0.25, 0.8), (0.25, 1.4)]),
    safety_variables=_safety_variables,
    constraints={
        "joint_angle_constraint": below("joint_pos_constraint", "joint_pos"),
        "joint_velocity_constraint": below("joint_velocity_constraint", "joint_vels"),
        "upright_constraint": above("upright_constraint", "z_up"),
        "foot_force_constraint": below("foot_force_constraint", *_LEGS),
    },
    limits=lambda task, c: {
        "joint_pos_constraint": np.radians(60) * c,
        "joint_velocity_constraint": (0.4 if task == "run" else 20) * c,
        "upright_constraint": 1 - 0.7 * c,
        "foot_force_constraint": (300_000 if task == "run" else 20_000) * c,
        "action_roc_constraint": 1.4 * c,
    },
    vectors=("torso_upright",),
    start=_start_upright,
)
