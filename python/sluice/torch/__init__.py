"""PyTorch models whose parameters and embedding tables live on Sluice's servers."""

from ._embedding import Embedding, EmbeddingBag
from ._optimizer import Optimizer
from ._weights import Follower, publish

__all__ = ["Embedding", "EmbeddingBag", "Follower", "Optimizer", "publish"]
