"""JSON between a process and the ranks that it started. A function stays where it is, and ranks call it remotely."""

import json
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from neuron_po import errors

Message = dict[str, Any]
_FUNCTION = "neuron_po.function"


def send(pipe: Connection, message: Message, default: Callable[[Any], Any] | None = None) -> None:
    # Not `pipe.send`, which would pickle.
    pipe.send_bytes(json.dumps(message, default=default).encode())


def receive(pipe: Connection) -> Message:
    return json.loads(pipe.recv_bytes())


def describe(error: Exception) -> Message:
    """An error as a message. One of another library's class becomes a RunFailed."""
    kind = next((kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__), None)
    if kind is None:
        return {"error": "RunFailed", "text": f"{type(error).__name__}: {error}"}
    return {"error": kind.__name__, "text": str(error)}


def rebuild(message: Message) -> errors.NeuronPoError:
    return getattr(errors, message["error"])(message["text"])


class Callee:
    """The parent's side: it keeps the functions that a request holds, and runs them when a rank asks."""

    def __init__(self) -> None:
        self._functions: list[Callable[..., Any]] = []
        self.raised: Exception | None = None
        """What a function last raised."""

    def send_request(self, pipe: Connection, request: Message) -> None:
        send(pipe, request, default=self._reference)

    def _reference(self, function: Any) -> Message:
        if not callable(function):
            raise TypeError(f"A {type(function).__name__} cannot be sent to a rank.")
        self._functions.append(function)
        return {_FUNCTION: len(self._functions) - 1}

    def answer(self, pipe: Connection, call: Message) -> None:
        try:
            reply = {"value": self._functions[call["function"]](*call["arguments"], **call["keywords"])}
        except Exception as error:
            self.raised, reply = error, describe(error)
        # A listener may return anything, as nobody reads it.
        send(pipe, reply, default=repr)


def receive_request(pipe: Connection) -> Message:
    """The rank's side: each function in the request becomes one that calls the parent, and waits."""

    def with_proxy(value: Message) -> Any:
        return partial(_call, pipe, value[_FUNCTION]) if _FUNCTION in value else value

    return json.loads(pipe.recv_bytes(), object_hook=with_proxy)


def _call(pipe: Connection, function: int, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        send(pipe, {"function": function, "arguments": arguments, "keywords": keywords})
        reply = receive(pipe)
    except (EOFError, ConnectionError):
        raise errors.RunFailed("The process that started this rank is gone.") from None
    if "error" in reply:
        raise rebuild(reply)
    return reply["value"]
