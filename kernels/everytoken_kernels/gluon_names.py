"""What Gluon has renamed between the versions of Triton that `card.has_gluon` admits."""

from triton.experimental.gluon import language as gl

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
