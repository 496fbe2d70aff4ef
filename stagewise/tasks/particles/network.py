"""Encode, process, decode: a graph network that gives each particle its acceleration."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stagewise.tasks.particles.graphs import Features, Graph, Model


def _mlp(inputs: int, settings: Model, outputs: int | None = None) -> nn.Sequential:
    """Build a small network. Without `outputs`, it ends in a normalised latent vector."""
    return nn.Sequential(nn.Linear(inputs, settings.latent), *_mlp_tail(settings, outputs))


def _mlp_tail(settings: Model, outputs: int | None = None) -> nn.Sequential:
    """Build all of such a network but its first layer."""
    latent, layers = settings.latent, nn.Sequential()
    for width in [latent] * (settings.hidden_layers - 1) + [outputs or latent]:
        layers.extend([nn.ReLU(inplace=True), nn.Linear(latent, width)])
    if not outputs:
        layers.append(nn.LayerNorm(latent))
    return layers


class Round(nn.Module):
    """One round of message passing.

    The messages' first layer acts on an edge and both its particles. It is split in three, so that
    the particles' parts are computed once for each particle and not once for each edge.
    """

    def __init__(self, settings: Model) -> None:
        super().__init__()
        size = settings.latent
        self.of_edge = nn.Linear(size, size, bias=False)
        self.of_sender = nn.Linear(size, size, bias=False)
        self.of_receiver = nn.Linear(size, size)
        self.message = _mlp_tail(settings)
        self.update = _mlp(2 * size, settings)

    def forward(self, nodes: Tensor, edges: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        senders, receivers = pairs
        first = self.of_edge(edges)
        first += self.of_sender(nodes).index_select(0, senders)
        first += self.of_receiver(nodes).index_select(0, receivers)
        messages = self.message(first).float()
        received = torch.zeros_like(nodes).index_add_(0, receivers, messages)
        return nodes + self.update(torch.cat([nodes, received], dim=1)), edges + messages


class Simulator(nn.Module):
    """The graph network. Under AMP only its rounds use 16 bits, so that no distance is rounded."""

    def __init__(self, features: Features, settings: Model) -> None:
        super().__init__()
        self.encode_nodes = _mlp(features.per_node, settings)
        self.encode_edges = _mlp(features.per_edge, settings)
        self.rounds = nn.ModuleList(Round(settings) for _ in range(settings.steps))
        self.decode = _mlp(settings.latent, settings, features.scene.dim)

    def forward(self, graph: Graph) -> Tensor:
        nodes, edges, pairs = graph
        device = nodes.device
        with torch.autocast(device.type, enabled=False):
            nodes, edges = self.encode_nodes(nodes), self.encode_edges(edges)
        if torch.is_autocast_enabled("cpu"):
            nodes, edges, pairs = _padded(nodes, edges, pairs)
        for passing in self.rounds:
            nodes, edges = passing(nodes, edges, pairs)
        with torch.autocast(device.type, enabled=False):
            return self.decode(nodes[: len(graph.nodes)])


def _padded(nodes: Tensor, edges: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add spare particles, and spare edges among those, so that graphs come in few sizes.

    A CPU compiles and keeps a 16-bit kernel for each size, which doubles the time and the memory.
    """
    spare_nodes, spare_edges = _shortfall(len(nodes)), _shortfall(len(edges))
    spare_pairs = pad(pairs, (0, spare_edges), value=len(nodes))
    return pad(nodes, (0, 0, 0, spare_nodes)), pad(edges, (0, 0, 0, spare_edges)), spare_pairs


def _shortfall(count: int) -> int:
    """Count what is lacking to the next size above, of eight sizes for each doubling."""
    step = 1 << max(count.bit_length() - 4, 0)
    return step - count % step
