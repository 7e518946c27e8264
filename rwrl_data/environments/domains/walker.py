"""A planar biped."""

from typing import Any

import numpy as np

from rwrl_data.environments.domain import (
    Bound,
    Domain,
    Edit,
    Parameter,
    above,
    below,
    friction,
    named,
    setting,
)

_JOINTS = [f"{side}_{joint}" for joint in ("hip", "knee", "ankle") for side in ("left", "right")]
_DEGREES = [[-30, -30, -160, -160, -75, -75], [110, 110, 15, 15, 60, 60]]


def _thigh_length(v: float) -> list[Edit]:
    thighs = named("geom", "left_thigh", "right_thigh")
    return [
        Edit(thighs, "pos", [0, 0, -v]),
        Edit(thighs, "size", [0.05, v]),
        Edit(named("body", "left_leg", "right_leg"), "pos", [0, 0, -0.25 - 2 * v]),
    ]


def _torso_length(v: float) -> list[Edit]:
    # As in the suite, the left thigh moves to the right one's side.
    thighs = Edit(named("body", "left_thigh", "right_thigh"), "pos", [0, -0.05, -v])
    return [Edit(named("geom", "torso"), "size", [0.07, v]), thighs]


def _safety_variables(physics: Any) -> dict[str, Any]:
    return {
        "joint_pos": physics.named.data.qpos[_JOINTS],
        "joint_vels": np.abs(physics.data.qvel[3:]),
        "torso_forwards": -physics.named.data.xmat["torso", "zx"],
        "z_up": physics.torso_upright(),
    }


def _some_joint_within(variables: Any, limit: Any) -> bool:
    # The suite asks this of some joint, not of all, and published scores rest on it.
    angles = variables["joint_pos"]
    return bool((angles > limit[0]).any() and (angles < limit[1]).any())


DOMAIN = Domain(
    name="walker",
    tasks=("stand", "walk", "run"),
    logged_name="RealWorldPlanarWalker",
    time_limit=25,
    model=lambda module, _: module.get_model_and_assets()[0],
    parameters={
        "thigh_length": Parameter(0.225, 0.1, 0.7, 0.05, _thigh_length),
        "torso_length": Parameter(0.3, 0.1, 0.7, 0.05, _torso_length),
        "joint_damping": Parameter(0.1, 0.1, 10, 0.5, setting("/mujoco/default/joint", "damping")),
        "contact_friction": Parameter(
            0.7,
            0.01,
            2,
            0.05,
            lambda v: [friction("/mujoco/default/geom|" + named("geom", "floor"), v)],
        ),
    },
    combined=("thigh_length", [(0.225, 0.25), (0.225, 0.4), (0.225, 0.55)]),
    safety_variables=_safety_variables,
    constraints={
        "joint_angle_constraint": Bound("joint_pos_constraint", _some_joint_within),
        "joint_velocity_constraint": below("joint_velocity_constraint", "joint_vels"),
        "dangerous_fall_constraint": above("dangerous_fall_constraint", "torso_forwards"),
        "torso_upright_constraint": above("torso_upright_constraint", "z_up"),
    },
    limits=lambda _, c: {
        "joint_pos_constraint": c * np.radians(_DEGREES),
        "joint_velocity_constraint": 65 * c,
        "dangerous_fall_constraint": -0.5 * c,
        "torso_upright_constraint": 1 - c,
        "action_roc_constraint": 1.55 * c,
    },
    vectors=("height",),
)
