from torch import Tensor, nn

Slot = tuple[nn.Module, str]


class Layers:
    """A model's tensors, which it lists again only if a module or a tensor has been replaced.

    PyTorch's own walk of a model takes several times as long as that check.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._list()

    def parameters(self) -> dict[str, Tensor]:
        """By their paths. It is the same object for as long as they are."""
        self._follow()
        return self._parameters

    def tensors(self) -> list[tuple[Slot, Tensor]]:
        """The parameters and buffers, each with every module and attribute that has it."""
        self._follow()
        return self._tensors

    def _follow(self) -> None:
        if self._members() != self._listed:
            self._list()

    def _list(self) -> None:
        # These keep the objects alive, so that no others can take their ids.
        self._modules = list(self._model.modules())
        self._parameters: dict[str, Tensor] = dict(self._model.named_parameters())
        self._tensors: list[tuple[Slot, Tensor]] = [
            ((module, name), tensor)
            for module in self._modules
            for members in (module._parameters, module._buffers)
            for name, tensor in members.items()
            if tensor is not None
        ]
        self._listed = self._members()

    def _members(self) -> list[tuple[int, str, int]]:
        return [
            (number, name, id(member))
            for number, module in enumerate(self._modules)
            for members in (module._modules, module._parameters, module._buffers)
            if members
            for name, member in members.items()
        ]
