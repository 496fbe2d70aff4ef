"""Encode, process, decode: a graph network that gives each particle its acceleration."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stagewise.tasks.particles.graphs import Example, Graph, Model


def _after_first_layer(settings: Model, outputs: int | None = None) -> nn.Sequential:
    """Build the rest of a small network. Without `outputs`, it ends in a normalised vector."""
    size, layers = settings.latent, list[nn.Module]()
    for width in [size] * (settings.hidden_layers - 1) + [outputs or size]:
        layers += [nn.ReLU(inplace=True), nn.Linear(size, width)]
    return nn.Sequential(*layers, *([] if outputs else [nn.LayerNorm(size)]))


def _network(inputs: int, settings: Model, outputs: int | None = None) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, settings.latent), *_after_first_layer(settings, outputs))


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
        self.message = _after_first_layer(settings)
        self.update = _network(2 * size, settings)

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

    def __init__(self, sizes: tuple[int, int], dim: int, settings: Model) -> None:
        super().__init__()
        self.encode_nodes, self.encode_edges = (_network(size, settings) for size in sizes)
        self.rounds = nn.ModuleList(Round(settings) for _ in range(settings.steps))
        self.decode = _network(settings.latent, settings, dim)

    def forward(self, graph: Graph) -> Tensor:
        device = next(self.decode.parameters()).device
        nodes, edges, pairs = (part.to(device) for part in graph)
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
    spare_nodes, spare_edges = (_shortfall(len(rows)) for rows in (nodes, edges))
    spare_pairs = pad(pairs, (0, spare_edges), value=len(nodes))
    return pad(nodes, (0, 0, 0, spare_nodes)), pad(edges, (0, 0, 0, spare_edges)), spare_pairs


def _shortfall(count: int) -> int:
    """Count what is lacking to the next size above, of eight sizes for each doubling."""
    step = 1 << max(count.bit_length() - 4, 0)
    return step - count % step


def squared_error(outputs: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """Sum the squared error over the particles that are not prescribed, and count those."""
    errors = (outputs - example.targets).square().mean(dim=1)
    return (errors * example.free).sum(), example.free.sum()
