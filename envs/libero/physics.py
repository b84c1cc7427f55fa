"""Stock LIBERO's control step, equal up to rounding, without the work whose results it throws away.

robosuite runs MuJoCo's whole forward pass three times in each of a step's 25 substeps, and looks every joint and
sensor up by name. One pass is enough: the controller needs only its first half, and the torques only its second.
"""

from typing import Any

import mujoco
import numpy as np
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error
from robosuite.utils.numba import jit_decorator

Array = np.ndarray


def advance(libero: Any, action: np.ndarray) -> bool:
    """Carry out one action in LIBERO's inner environment, and say whether the task is done."""
    model, data, robot = libero.sim.model._model, libero.sim.data._data, libero.robots[0]
    arm, gripper = robot.controller, robot.gripper
    mujoco.mj_step1(model, data)
    robot.control(action, policy_step=True)  # sets the goal that the other substeps follow
    mujoco.mj_step2(model, data)

    site, joints = model.site(arm.eef_name).id, slice(arm.qvel_index[0], arm.qvel_index[-1] + 1)
    jacobian, inertia = np.empty((6, model.nv)), np.empty((model.nv, model.nv))
    moving, turning = jacobian[:3], jacobian[3:]
    # Views of MuJoCo's arrays, which each substep fills anew.
    pose = data.site_xpos[site], data.site_xmat[site].reshape(3, 3)
    dynamics = jacobian[:, joints], inertia[joints, joints], data.qfrc_bias[joints]
    motion = data.qpos[arm.qpos_index[0] : arm.qpos_index[-1] + 1], data.qvel[joints]
    goal = np.array(arm.goal_pos), np.array(arm.goal_ori, np.float64), arm.initial_joint
    motors, limits = np.array(robot._ref_joint_actuator_indexes), robot.torque_limits
    fingers = np.array([model.actuator(name).id for name in gripper.actuators])
    ranges, closing = model.actuator_ctrlrange[fingers], np.array([-1.0, 1.0]) * gripper.speed * np.sign(action[-1])
    controls, speeds, packed_inertia = data.ctrl, data.qvel, data.qM

    for _ in range(int(libero.control_timestep / libero.model_timestep) - 1):
        mujoco.mj_step1(model, data)
        mujoco.mj_jacSite(model, data, moving, turning, site)
        mujoco.mj_fullM(model, inertia, packed_inertia)
        velocity = moving.dot(speeds), turning.dot(speeds)
        controls[motors] = _arm_torques(*goal, *pose, *velocity, *motion, *dynamics, arm.kp, arm.kd, *limits)
        controls[fingers] = _move_fingers(gripper.current_action, closing, ranges)
        mujoco.mj_step2(model, data)
    libero._post_process()
    return bool(libero._check_success())


@jit_decorator
def _arm_torques(
    goal_position: Array,
    goal_rotation: Array,
    rest_angles: Array,
    position: Array,
    rotation: Array,
    velocity: Array,
    spin: Array,
    angles: Array,
    speeds: Array,
    jacobian: Array,
    inertia: Array,
    bias: Array,
    stiffness: Array,
    damping: Array,
    low: Array,
    high: Array,
) -> Array:
    """robosuite's operational-space control, with position and rotation uncoupled as in LIBERO."""
    jacobian, inertia = jacobian.copy(), inertia.copy()
    force = (goal_position - position) * stiffness[:3] - velocity * damping[:3]
    torque = orientation_error(goal_rotation, rotation) * stiffness[3:] - spin * damping[3:]
    _, to_force, to_torque, nullspace = opspace_matrices(inertia, jacobian, jacobian[:3], jacobian[3:])
    wrench = np.concatenate((to_force @ force, to_torque @ torque))
    torques = jacobian.T @ wrench + bias + nullspace_torques(inertia, nullspace, rest_angles, angles, speeds)
    return np.minimum(np.maximum(torques, low), high)


@jit_decorator
def _move_fingers(command: Array, closing: Array, ranges: Array) -> Array:
    """Moves the gripper's `command` on in place, and gives it in the actuators' units."""
    command[:] = np.clip(command + closing, -1.0, 1.0)
    return 0.5 * (ranges[:, 1] + ranges[:, 0]) + 0.5 * (ranges[:, 1] - ranges[:, 0]) * command
