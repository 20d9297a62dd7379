import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._client import Client
from .._errors import Error
from .._pending import Pending
from . import _calls
from ._dense import as_real, for_wire, same_bits

# After these, a push has changed nothing and its step is still open.
REFUSALS = {
    "INVALID_ARGUMENT",
    "OUT_OF_RANGE",
    "NOT_FOUND",
    "FAILED_PRECONDITION",
    "RESOURCE_EXHAUSTED",
}
# A loop that has changed its gradients is likely to go on so, which would send each twice.
_STEPS_TO_PAUSE = 100


def already_applied(what: str) -> RuntimeError:
    return RuntimeError(
        f"{what} after backward had pushed a gradient, which outside sync mode applies at once; "
        "make the optimizer with overlap=False"
    )


class EarlyPushes:
    """Sends dense gradients while backward still runs, and takes back those that then change.

    It sends copies, which the user cannot write to, and which show any later change.
    """

    def __init__(self, client: Client, bucket_bytes: int, may_push: Callable[[], bool]) -> None:
        """`may_push` is a bound method, which is asked before a step's first push."""
        self._client, self._bucket_bytes = client, bucket_bytes
        self._may_push = weakref.WeakMethod(may_push)
        self._parameters: dict[str, Tensor] = {}
        self._hooks: dict[str, Any] = {}
        self._pause = 0
        self._clear()

    def _clear(self) -> None:
        self._waiting: list[str] = []
        self._waiting_bytes = 0
        self.sent: dict[str, Tensor] = {}
        self._pushes: list[Pending[None]] = []
        self._stopped = False
        self._versions: dict[str, int] = {}

    def watch(self, name: str, parameter: Tensor) -> None:
        report = weakref.WeakMethod(self._on_gradient)
        with torch.enable_grad():
            view: Any = parameter.view_as(parameter)
        accumulator = view.grad_fn.next_functions[0][0]
        hook = accumulator.register_hook(lambda *_: method(name) if (method := report()) else None)
        self.forget(name)
        # The hook lasts only as long as its node.
        self._parameters[name], self._hooks[name] = parameter, (accumulator, hook)

    def forget(self, name: str) -> None:
        if name in self._hooks:
            self._hooks.pop(name)[1].remove()
            del self._parameters[name]

    def was_rewritten(self) -> bool:
        """Whether a gradient has been written to since backward, as far as PyTorch counts."""
        return any(
            (gradient := self._gradient(name)) is not None and gradient._version != version
            for name, version in self._versions.items()
        )

    def expect_rewriting(self) -> None:
        self._versions.clear()

    def settle(self) -> set[str]:
        """Returns the names whose gradients the servers have as they are now."""
        refusal = self._await_pushes()
        changed = (n for n, sent in self.sent.items() if not self._is_unchanged(n, sent))
        name = next(changed, None)
        if name is None and refusal is None:
            return set(self.sent)
        if refusal is not None and self._client.mode != "sync":
            self._clear()
            raise refusal
        self._pause = _STEPS_TO_PAUSE if self._client.mode == "sync" else 0
        self.discard(f"the gradient of {name} changed")
        return set()

    def discard(self, why: str) -> None:
        """Takes back all that has left in the open step."""
        refusal, sent = self._await_pushes(), bool(self.sent)
        only_refused = refusal is not None and len(self._pushes) == 1
        self._clear()
        if sent and self._client.mode == "sync":
            _calls.withdraw(self._client)
        elif sent and not only_refused:
            raise already_applied(why)

    def end_step(self) -> None:
        self._clear()
        self._pause = max(0, self._pause - 1)

    def _gradient(self, name: str) -> Tensor | None:
        return self._parameters[name].grad if name in self._parameters else None

    def _is_unchanged(self, name: str, sent: Tensor) -> bool:
        now = self._gradient(name)
        return now is not None and not now.is_sparse and same_bits(as_real(now), sent)

    def _await_pushes(self) -> Error | None:
        refusal = None
        for push in self._pushes:
            try:
                push.wait()
            except Error as error:
                if error.code not in REFUSALS:
                    self._clear()
                    raise
                refusal = refusal or error
        return refusal

    def _on_gradient(self, name: str) -> None:
        if (gradient := self._gradient(name)) is None:
            return
        # A second backward adds to what the first has left.
        self._stopped |= name in self._versions
        self._versions[name] = gradient._version
        if self._stopped or self._pause or gradient.is_sparse or name in self.sent:
            return
        self._waiting.append(name)
        self._waiting_bytes += gradient.numel() * gradient.element_size()
        if self._waiting_bytes < self._bucket_bytes:
            return
        if not self.sent and not ((may_push := self._may_push()) and may_push()):
            self._stopped = True
            return
        ready = {
            n: as_real(g).clone() for n in self._waiting if (g := self._gradient(n)) is not None
        }
        self._waiting, self._waiting_bytes = [], 0
        gradients = {n: for_wire(g) for n, g in ready.items()}
        self._pushes.append(self._client.start_push(gradients, end_step=False))
        self.sent.update(ready)
