"""Keeps the store at which workers meet on loopback.

PyTorch's store listens on every interface, whatever address it is given, and asks for no password.
"""

import functools
import importlib
import socket
from typing import Any

_LOOPBACK = "127.0.0.1"


@functools.cache
def confine_store() -> None:
    # `torch.distributed.rendezvous`, as an attribute, is a function that hides this module.
    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    make_store = rendezvous.TCPStore

    def on_loopback(*args: Any, **options: Any) -> Any:
        if options.get("is_master") and options.get("host_name") == _LOOPBACK:
            listener = socket.create_server((_LOOPBACK, options["port"]))
            # The store closes the socket. vLLM also avoids libuv where it passes one.
            options |= {"master_listen_fd": listener.detach(), "use_libuv": False}
        return make_store(*args, **options)

    rendezvous.TCPStore = on_loopback
