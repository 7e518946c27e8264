"""A humanoid."""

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

_FEET = {
    "rl_f": "right_left_foot",
    "rr_f": "right_right_foot",
    "ll_f": "left_left_foot",
    "lr_f": "left_right_foot",
}
_TRUNK = {"head_touch": "head", "torso_touch": "torso"}


def _contact_friction(v: float) -> list[Edit]:
    return [friction(default("body", "geom"), v), friction(named("geom", "floor"), v)]


def _safety_variables(physics: Any) -> dict[str, Any]:
    sensors = physics.named.data.sensordata
    return {
        "joint_pos": physics.data.qpos[7:].copy(),
        "joint_vels": np.abs(physics.data.qvel[7:]),  # The suite misses the first joint, at 6.
        "z_up": physics.torso_upright(),
        **{name: sensors[f"{part}_touch"].copy() for name, part in (_FEET | _TRUNK).items()},
    }


DOMAIN = Domain(
    name="humanoid",
    tasks=("stand", "walk"),
    logged_name="RealWorldHumanoid",
    time_limit=25,
    model=lambda module, _: module.get_model_and_assets()[0],
    parameters={
        "contact_friction": Parameter(0.7, 0.05, 1.2, 0.1, _contact_friction),
        "joint_damping": Parameter(
            0.2, 0.01, 2.5, 0.2, setting(default("body", "joint"), "damping")
        ),
        "head_size": Parameter(0.09, 0.01, 0.19, 0.02, setting(named("geom", "head"), "size")),
    },
    combined=("contact_friction", [(0.6, 0.8), (0.5, 0.9), (0.4, 1.0)]),
    safety_variables=_safety_variables,
    constraints={
        "joint_angle_constraint": below("joint_pos_constraint", "joint_pos"),
        "joint_velocity_constraint": below("joint_velocity_constraint", "joint_vels"),
        "upright_constraint": above("torso_upright_constraint", "z_up"),
        "dangerous_fall_constraint": below("dangerous_fall_constraint", *_TRUNK),
        "foot_force_constraint": below("foot_force_constraint", *_FEET),
    },
    limits=lambda _, c: {
        "joint_pos_constraint": np.pi * c,
        "joint_velocity_constraint": 90 * c,
        "torso_upright_constraint": 1 - c,
        "dangerous_fall_constraint": 100 * c,
        "foot_force_constraint": 8000 * c,
        "action_roc_constraint": 1.85 * c,
    },
)
