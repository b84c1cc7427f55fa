"""Opens a GL context on a chosen GPU, and says what draws in it."""

import contextlib
import ctypes
import importlib
import os
from collections.abc import Iterator
from typing import Any

from .installation import gl_error, prepare_gl

DEVICE_VARIABLE = "MUJOCO_EGL_DEVICE_ID"
EGL_CUDA_DEVICE_NV = 0x323A
SOFTWARE_RENDERERS = ("llvmpipe", "softpipe", "swrast", "software")


def open_context(size: int, card: int = 0) -> Any:
    """A current context on the card that CUDA numbers `card`, if EGL has it, and otherwise on EGL's first device."""
    prepare_gl()
    try:
        # mujoco.GLContext is fixed by the first import of MuJoCo, which another environment may have made.
        binding = importlib.import_module("mujoco.egl" if os.environ.get("MUJOCO_GL") == "egl" else "mujoco")
        with _egl_device_of(card):
            context = binding.GLContext(size, size)
        context.make_current()
    except Exception as error:  # each GL binding raises its own kind
        raise gl_error(error) from error
    return context


def renderer_name(card: int = 0) -> str:
    context = open_context(16, card)
    try:
        from OpenGL import GL

        return GL.glGetString(GL.GL_RENDERER).decode()
    finally:
        context.free()


def is_software(renderer: str) -> bool:
    return any(name in renderer.lower() for name in SOFTWARE_RENDERERS)


def cuda_cards() -> list[int | None]:
    """CUDA's number for each EGL device, in EGL's order. A device that CUDA does not see has None."""
    from mujoco.egl import egl_ext as egl

    signature = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    query = signature(egl.eglGetProcAddress("eglQueryDeviceAttribEXT"))
    card = ctypes.c_ssize_t()
    return [card.value if query(each, EGL_CUDA_DEVICE_NV, card) else None for each in egl.eglQueryDevicesEXT()]


@contextlib.contextmanager
def _egl_device_of(card: int) -> Iterator[None]:
    """EGL has its own order of the cards, and ignores CUDA_VISIBLE_DEVICES. MuJoCo keeps a process's first choice."""
    ours_to_choose = os.environ.get("MUJOCO_GL") == "egl" and DEVICE_VARIABLE not in os.environ
    if not ours_to_choose or card not in (cards := cuda_cards()):
        yield
        return
    os.environ[DEVICE_VARIABLE] = str(cards.index(card))
    try:
        yield
    finally:
        # robosuite refuses to be imported, in any child process, if this number is not in CUDA_VISIBLE_DEVICES.
        del os.environ[DEVICE_VARIABLE]
