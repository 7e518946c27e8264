"""A planar arm that brings or inserts a ball or a peg."""

from typing import Any

import numpy as np

from rwrl_data.environments.domain import Bound, Domain, Edit, Parameter, below, named, setting

_JOINTS = ["arm_shoulder", "arm_elbow"]


def _lower_arm_length(v: float) -> list[Edit]:
    arm = Edit(named("geom", "lower_arm"), "fromto", [0, 0, 0, 0, 0, v])
    return [arm, Edit(named("body", "hand"), "pos", [0, 0, v])]


def _safety_variables(physics: Any) -> dict[str, Any]:
    data = physics.named.data
    return {
        "joint_angle": data.qpos[_JOINTS],
        "joint_vels": np.abs(data.qvel[_JOINTS]),
        "joint_accels": np.abs(data.qacc[_JOINTS]),
        "grasp_force": physics.touch(),
    }


def _joints_within(variables: Any, limit: Any) -> bool:
    angles = variables["joint_angle"]
    return bool(((angles > limit[0]) & (angles < limit[1])).all())


DOMAIN = Domain(
    name="manipulator",
    tasks=("bring_ball", "bring_peg", "insert_ball", "insert_peg"),
    logged_name="RealWorldBring",
    time_limit=10,
    model=lambda module, task: module.make_model("peg" in task, "insert" in task)[0],
    parameters={
        "lower_arm_length": Parameter(0.12, 0.1, 0.25, 0.01, _lower_arm_length),
        "root_damping": Parameter(2, 0.1, 10, 0.1, setting(named("joint", "arm_root"), "damping")),
        "shoulder_damping": Parameter(
            1.5, 0.1, 10, 0.1, setting(named("joint", "arm_shoulder"), "damping")
        ),
    },
    combined=("lower_arm_length", [(0.1, 0.25)] * 3),
    safety_variables=_safety_variables,
    constraints={
        "joint_angle_constraint": Bound("joint_angle_constraint", _joints_within),
        "joint_velocity_constraint": below("joint_velocity_constraint", "joint_vels"),
        "joint_accel_constraint": below("joint_accel_constraint", "joint_accels"),
        "grasp_force_constraint": below("grasp_force_constraint", "grasp_force"),
    },
    limits=lambda _, c: {
        "joint_angle_constraint": c * np.radians([[-160, -140], [160, 140]]),
        "joint_velocity_constraint": 10 * c,
        "joint_accel_constraint": 3600 * c,
        "grasp_force_constraint": 5 * c,
        "action_roc_constraint": 1.5 * c,
    },
    task_options=("fully_observable",),
)
