"""PyTorch models whose parameters and embedding tables live on Sluice's servers."""

from ._clip import clip_grad_norm_
from ._dict import EmbeddingDict
from ._embedding import Embedding, EmbeddingBag
from ._follower import Follower
from ._limit import set_max_copy_bytes
from ._optimizer import Optimizer
from ._plain import to_plain
from ._publisher import Publisher, publish

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingDict",
    "Follower",
    "Optimizer",
    "Publisher",
    "clip_grad_norm_",
    "publish",
    "set_max_copy_bytes",
    "to_plain",
]
