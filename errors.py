"""The exception for errors that a user can fix."""


class UserError(ValueError):
    """An invalid config or dataset. Command lines print its message and no traceback."""


def make_render_error(task_name: str, cause: Exception) -> UserError:
    return UserError(
        f"Cannot render {task_name}: {cause}\nWithout a display, set MUJOCO_GL=egl (Debian: libegl1), or "
        "MUJOCO_GL=osmesa (Debian: libosmesa6)."
    )
