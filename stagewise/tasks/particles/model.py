"""The graph networks, which give each particle its scaled acceleration.

Under AMP only their rounds of message passing use 16 bits, so that no distance is rounded.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from stagewise.tasks.particles.features import Features, Graph
from stagewise.tasks.particles.settings import Model

SHELLS, INNERMOST = 8, 0.3  # of distance, from that share of the radius to all of it
LONGEST = 5  # of a scaled vector that a force acts along, so that no rollout runs away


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

    def __init__(self, settings: Model, updates_nodes: bool) -> None:
        super().__init__()
        size = settings.latent
        self.of_edge = nn.Linear(size, size, bias=False)
        self.of_sender = nn.Linear(size, size, bias=False)
        self.of_receiver = nn.Linear(size, size)
        self.message = _mlp_tail(settings)
        self.update = _mlp(2 * size, settings) if updates_nodes else None

    def forward(self, nodes: Tensor, edges: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
        senders, receivers = pairs
        first = self.of_edge(edges)
        first += self.of_sender(nodes).index_select(0, senders)
        first += self.of_receiver(nodes).index_select(0, receivers)
        messages = self.message(first).float()
        if self.update:
            received = torch.zeros_like(nodes).index_add_(0, receivers, messages)
            nodes = nodes + self.update(torch.cat([nodes, received], dim=1))
        return nodes, edges + messages


class Processor(nn.Module):
    """Encodes the particles and the pairs, and passes messages between them."""

    def __init__(
        self, per_node: int, per_edge: int, settings: Model, steps: int, needs_nodes: bool = True
    ) -> None:
        super().__init__()
        self.encode_nodes = _mlp(per_node, settings)
        self.encode_edges = _mlp(per_edge, settings)
        updates = [*[True] * (steps - 1), needs_nodes]
        self.rounds = nn.ModuleList(Round(settings, update) for update in updates)

    def process(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Give the latent vectors of the particles and of the edges."""
        nodes, edges, pairs = graph
        with torch.autocast(nodes.device.type, enabled=False):
            nodes, edges = self.encode_nodes(nodes), self.encode_edges(edges)
        if torch.is_autocast_enabled("cpu"):
            nodes, edges, pairs = _padded(nodes, edges, pairs)
        for passing in self.rounds:
            nodes, edges = passing(nodes, edges, pairs)
        return nodes[: len(graph.nodes)], edges[: len(graph.edges)]


class Simulator(Processor):
    """The architecture of GNS (Sanchez-Gonzalez et al. 2020), which decodes each particle."""

    def __init__(self, features: Features, settings: Model) -> None:
        super().__init__(features.per_node, features.per_edge, settings, features.choices.steps)
        self.decode = _mlp(settings.latent, settings, features.scene.dim)

    def forward(self, graph: Graph) -> Tensor:
        nodes, _ = self.process(graph)
        with torch.autocast(nodes.device.type, enabled=False):
            return self.decode(nodes)


class PairSimulator(Processor):
    """Decodes a force for each pair, which acts on both its particles, in opposite directions.

    An output of zero is free fall. A pile passes a wall's push on further in one step than messages
    reach, so each particle that is linked to a wall gets a term of its own for that support.

    A closed system has no such term, and no direction or speed is special in it. There the network
    sees only lengths and angles within a pair, and its forces follow the pair's own vectors.
    """

    def __init__(self, features: Features, settings: Model) -> None:
        scene, history, dim = features.scene, features.history, features.scene.dim
        is_closed = features.conserves_momentum and not scene.has_walls
        per_node = features.per_node - (history * dim if is_closed else 0)
        per_edge = 1 + SHELLS + 2 * history + (0 if is_closed else (1 + history) * dim)
        super().__init__(per_node, per_edge, settings, features.choices.steps, not is_closed)
        self.history, self.dim, self.is_closed = history, dim, is_closed
        self.decode_pair = _mlp(settings.latent, settings, 1 + (history if is_closed else dim))
        if is_closed:  # where dozens of neighbours' random forces would take long to unlearn
            with torch.no_grad():
                for weight in self.decode_pair[-1].parameters():
                    weight.mul_(0.02)
        else:
            self.decode_support = _mlp(settings.latent, settings, dim)
        linear = [layer for layer in self.modules() if isinstance(layer, nn.Linear)]
        self.hidden_layers = [layer for layer in linear if layer.out_features == settings.latent]

    def forward(self, graph: Graph) -> Tensor:
        inputs, vectors = self._inputs(graph)
        nodes, edges = self.process(inputs)
        senders, receivers = graph.pairs
        mobility, supported = graph.nodes[:, -2:].chunk(2, dim=1)
        with torch.autocast(nodes.device.type, enabled=False):
            strengths = self.decode_pair(edges)
            if self.is_closed:
                forces = (strengths[..., None] * vectors).sum(dim=1)
            else:
                forces = strengths[:, :1] * vectors[:, 0] + strengths[:, 1:]
            total = forces.new_zeros(len(nodes), self.dim).index_add_(0, receivers, forces)
            accelerations = mobility * total.index_add_(0, senders, forces, alpha=-1)
            if self.is_closed:
                return accelerations
            return accelerations + supported * self.decode_support(nodes)

    def _inputs(self, graph: Graph) -> tuple[Graph, Tensor]:
        """Describe each pair in its own terms, and give its vectors as [edge, vector, axis].

        Those are its direction, its relative velocity, and its last relative accelerations.
        """
        nodes, edges, (senders, receivers) = graph
        dim, motion = self.dim, self.history * self.dim
        apart, distance, slip = edges.split([dim, 1, dim], dim=1)
        direction = (apart / distance.clamp(min=1e-6))[:, None]
        past = nodes[:, dim:motion]
        relative = torch.hstack(
            [slip, past.index_select(0, senders) - past.index_select(0, receivers)]
        )
        relative = relative.unflatten(1, (self.history, dim))

        centres = torch.linspace(INNERMOST, 1, SHELLS, device=edges.device)
        shells = torch.exp(
            -((distance - centres) * SHELLS / (1 - INNERMOST)).square().clamp(max=30)
        )
        along = (relative * direction).sum(dim=2)
        with_slip = (relative * relative[:, :1]).sum(dim=2).asinh()
        columns = [distance, shells, along, with_slip]
        if self.is_closed:
            nodes = nodes[:, motion:]
            relative = relative * (1 + relative.square().sum(2, keepdim=True) / LONGEST**2).rsqrt()
        else:
            columns += [apart, relative.flatten(1)]
        return Graph(nodes, torch.hstack(columns), graph.pairs), torch.hstack([direction, relative])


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
