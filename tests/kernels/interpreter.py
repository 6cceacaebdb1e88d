"""Triton's interpreter, as the tests want it."""

import dataclasses
import functools

import torch


@functools.cache
def adjust_the_interpreter():
    from triton.runtime import interpreter

    _round_as_a_card_does(interpreter)
    _drop_idle_work(interpreter)


def _round_as_a_card_does(interpreter):
    """It drops a carry as it rounds to FP8, so that 1.97 becomes 1 and not 2."""
    import triton.language as tl

    convert = interpreter._convert_float

    def exactly(values, source, target, rounding):
        if target == tl.float8e4nv:
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        if source == tl.float8e4nv and target == tl.float16:
            return torch.tensor(values).view(torch.float8_e4m3fn).half().numpy()
        return convert(values, source, target, rounding)

    interpreter._convert_float = exactly


def _drop_idle_work(interpreter):
    """Half of its time goes to three things that change no result."""
    # It looks for overflow in each sum, but reports it only when debugging.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds a table of types for each look-up.
    look_up, types = interpreter._get_np_dtype, {}

    def numpy_type(kind):
        if (name := kind.scalar.name) not in types:
            types[name] = look_up(kind)
        return types[name]

    interpreter._get_np_dtype = numpy_type

    # It patches the language again at each call of a function, though that lasts for the launch.
    launch, patched = interpreter.GridExecutor.__call__, set()

    def launching(executor, /, *args, **kwargs):
        patched.clear()
        return launch(executor, *args, **kwargs)

    def calling(function, /, *args, **kwargs):
        if function.fn.__module__ not in patched:
            patched.add(function.fn.__module__)
            interpreter._patch_lang(function.fn)
        return function.rewrite()(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launching
    interpreter.InterpretedFunction.__call__ = calling
