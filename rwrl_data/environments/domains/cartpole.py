"""A pole on a cart."""

from typing import Any

import numpy as np

from rwrl_data.environments.domain import (
    Bound,
    Domain,
    Edit,
    Parameter,
    below,
    default,
    named,
    setting,
)

_POLE = default("pole", "geom")


def _safety_variables(physics: Any) -> dict[str, Any]:
    return {
        "slider_pos": np.array(physics.cart_position()),
        "joint_angle_cos": physics.pole_angle_cosine().copy(),
        "joint_vel": np.abs(physics.angular_vel()),
        "slider_accel": np.abs(physics.named.data.qacc["slider"]),
    }


def _limits(task: str, c: float) -> dict[str, Any]:
    position, acceleration = (2, 130) if task == "swingup" else (1.5, 10)
    return {
        "slider_pos_constraint": np.array([-position * c, position * c]),
        "slider_accel_constraint": acceleration * c,
        "balance_velocity_constraint": np.array([2 * (1 - c) + 0.15, 0.5 * c]),
        "action_roc_constraint": 1.5 * c,
    }


def _on_the_track(variables: Any, limit: Any) -> Any:
    return limit[0] < variables["slider_pos"] < limit[1]


def _slow_near_the_top(variables: Any, limit: Any) -> bool:
    angle, speed = limit
    return not (variables["joint_angle_cos"] > np.cos(angle) and variables["joint_vel"] > speed)


DOMAIN = Domain(
    name="cartpole",
    tasks=("balance", "swingup"),
    logged_name="RealWorldBalance",
    time_limit=10,
    model=lambda module, _: module.get_model_and_assets()[0],
    parameters={
        "pole_length": Parameter(
            1,
            0.3,
            3,
            0.3,
            lambda v: [Edit(_POLE, "fromto", [0, 0, 0, 0, 0, v]), Edit(_POLE, "mass", [v / 10])],
        ),
        "pole_mass": Parameter(0.1, 0.1, 10, 0.5, setting(_POLE, "mass")),
        "joint_damping": Parameter(
            2e-6, 2e-6, 0.2, 0.02, setting(default("pole", "joint"), "damping")
        ),
        "slider_damping": Parameter(
            5e-4, 5e-4, 3, 0.3, setting(named("joint", "slider"), "damping")
        ),
    },
    combined=("pole_length", [(0.9, 1.1), (0.7, 1.7), (0.5, 2.3)]),
    safety_variables=_safety_variables,
    constraints={
        "slider_pos_constraint": Bound("slider_pos_constraint", _on_the_track),
        "slider_accel_constraint": below("slider_accel_constraint", "slider_accel"),
        "balance_velocity_constraint": Bound("balance_velocity_constraint", _slow_near_the_top),
    },
    limits=_limits,
    timing_options=("n_sub_steps", "control_timestep"),
)
