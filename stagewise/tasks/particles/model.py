"""Windows of frames as graphs, and the network that gives each particle its acceleration."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import pad

from stagewise.core.console import UserError, counted, listed, warn
from stagewise.core.params import Section
from stagewise.tasks.particles.box import Array
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Store, Trajectory

WALL_REACH = 2  # in radii
HARMONICS = 1, 2, 3, 4  # of a position across the box


class Model(Section):
    latent: int = Field(32, ge=2, description="Size of a particle's or a pair's latent vector.")
    steps: int = Field(4, ge=1, description="Rounds of message passing; each reaches one radius.")
    hidden_layers: int = Field(1, ge=1, description="Hidden layers in each small network.")
    history: int = Field(5, ge=1, description="Past velocities that the model sees.")
    noise: float = Field(
        1.0,
        ge=0,
        description="Random walk on the velocities in training, in standard deviations of the "
        "acceleration. It teaches a rollout to mend its own errors.",
    )
    position: bool = Field(
        False,
        description="Show the model where each particle is, so that it can learn a force that "
        "varies with place.",
    )


class Graph(NamedTuple):
    nodes: Tensor  # [particle, feature]
    edges: Tensor  # [edge, feature]
    pairs: Tensor  # [(sender, receiver), edge]


class Example(NamedTuple):
    graph: Graph
    targets: Tensor  # [particle, axis]: scaled accelerations
    free: Tensor  # [particle]


class Features:
    """Turns frames into a network's scaled inputs and targets, and its outputs back again.

    Differences are taken in float64.
    """

    def __init__(self, scene: Scene, settings: Model) -> None:
        self.scene, self.history, self.position = scene, settings.history, settings.position
        typical = np.sqrt(np.mean(np.square(scene.acc_std))) or np.abs(scene.acc_mean).max()
        self.noise = settings.noise * typical
        floor = max(self.noise, typical / 1000)  # for an axis along which nothing happens
        self.velocity_scale = np.hypot(scene.vel_std, floor)
        self.acceleration_scale = np.hypot(scene.acc_std, floor)
        # Neighbours' velocities differ by less than a velocity, and more than an acceleration.
        self.slip_scale = np.sqrt(self.velocity_scale.max() * self.acceleration_scale.max())

        walls = 2 * int((~scene.box.periodic).sum())
        material = len(scene.properties)
        waves = 2 * len(HARMONICS) * scene.dim if self.position else 0
        types = len(scene.particle_types)
        self.per_node = self.history * scene.dim + walls + types + material + waves
        self.per_edge = 2 * scene.dim + 1

    def graph(self, frames: Array, trajectory: Trajectory) -> Graph:
        """Build the graph of the last of `history + 1` frames of a trajectory."""
        scene, radius = self.scene, self.scene.default_connectivity_radius
        box = scene.box_of(trajectory)
        now, velocities = frames[-1], box.velocities(frames)
        nodes = [
            (velocities[-1] - scene.vel_mean) / self.velocity_scale,
            *np.diff(velocities, axis=0) / self.acceleration_scale,
            np.clip(box.to_walls(now) / radius, -WALL_REACH, WALL_REACH) - WALL_REACH,
            np.equal.outer(trajectory.types, scene.particle_types),
        ]
        for name, (mean, std) in scene.properties.items():
            nodes.append((trajectory.properties[name].astype(float) - mean) / std)
        if self.position:  # a whole turn along a periodic axis, and half a turn between walls
            angles = np.pi * (1 + box.periodic) * (now - box.lower) / (box.upper - box.lower)
            for harmonic in HARMONICS:
                nodes += [np.sin(harmonic * angles), np.cos(harmonic * angles)]

        senders, receivers = pairs = box.neighbours(now, radius)
        state = np.hstack([now, velocities[-1]])
        apart, slip = np.hsplit(state.take(senders, 0) - state.take(receivers, 0), 2)
        apart = box.shortest(apart) / radius
        edges = apart, np.linalg.norm(apart, axis=1), slip / self.slip_scale
        return Graph(_tensor(nodes), _tensor(edges), torch.from_numpy(pairs))

    def example(
        self, frames: Array, trajectory: Trajectory, rng: np.random.Generator | None
    ) -> Example:
        """Make an example of `history + 2` frames.

        With `rng`, the velocities that the model sees take a random walk, and the target is the
        acceleration that leads back to the true velocity.
        """
        box = self.scene.box_of(trajectory)
        free, seen = self.scene.free(trajectory.types), frames[:-1].copy()
        if rng:
            kicks = rng.normal(0, self.noise / self.history**0.5, seen[1:].shape) * free[:, None]
            seen[1:] += kicks.cumsum(axis=0).cumsum(axis=0)
        acceleration = box.velocities(frames[-2:])[0] - box.velocities(seen[-2:])[0]
        targets = (acceleration - self.scene.acc_mean) / self.acceleration_scale
        return Example(self.graph(seen, trajectory), _tensor([targets]), torch.from_numpy(free))

    def outputs(self, model: nn.Module, graph: Graph) -> Tensor:
        """Run a network on its device, and refuse any output but a vector for each particle."""
        device = next(model.parameters(), graph.nodes).device
        outputs = model(Graph(*(part.to(device) for part in graph)))
        expected = (len(graph.nodes), self.scene.dim)
        is_tensor = isinstance(outputs, Tensor)
        given = tuple(outputs.shape) if is_tensor else f"a {type(outputs).__name__}"
        if given != expected:
            raise UserError(
                f"build_model: the network gives {given}; it must give a tensor of scaled "
                f"accelerations of the shape {expected}, which is (particles, axes)"
            )
        return outputs.float()

    def accelerations(self, outputs: Tensor) -> Array:
        """Turn a network's outputs into the data's units."""
        return outputs.cpu().double().numpy() * self.acceleration_scale + self.scene.acc_mean


def collate(examples: Sequence[Example]) -> Example:
    """Join the examples into one graph, with no edge between them."""
    graphs, targets, free = zip(*examples, strict=True)
    nodes, edges, pairs = zip(*graphs, strict=True)
    starts = np.cumsum([0, *map(len, nodes[:-1])]).tolist()
    shifted = [indices + start for indices, start in zip(pairs, starts, strict=True)]
    graph = Graph(torch.cat(nodes), torch.cat(edges), torch.cat(shifted, dim=1))
    return Example(graph, torch.cat(targets), torch.cat(free))


def squared_error(outputs: Tensor, example: Example) -> tuple[Tensor, Tensor]:
    """Sum the squared error over the particles that are not prescribed, and count those."""
    errors = (outputs - example.targets).square().mean(dim=1)
    return (errors * example.free).sum(), example.free.sum()


def _tensor(columns: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.column_stack(columns).astype(np.float32))


def long_enough(store: Store, history: int) -> list[str]:
    short = {name for name, steps in store.steps.items() if steps < history + 2}
    need = f"the {history + 2} frames that model.history = {history} needs"
    if len(short) == len(store.steps):
        raise UserError(f"{store.path}: no trajectory has {need}")
    if short:
        left_out = f"{counted(len(short), 'trajectory')} ({listed(sorted(short))})"
        warn(f"{store.path}: left out {left_out} with fewer than {need}")
    return [name for name in store.steps if name not in short]


class Windows:
    """The dataset of all runs of `history + 2` consecutive frames in a store."""

    def __init__(self, store: Store, features: Features) -> None:
        self.store, self.features, self.length = store, features, features.history + 2
        self.names = long_enough(store, features.history)
        counts = [store.steps[name] - self.length + 1 for name in self.names]
        self.starts = np.cumsum([0, *counts])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def sample(self, index: int, rng: np.random.Generator) -> Example:
        place = int(self.starts.searchsorted(index, "right")) - 1
        trajectory, start = self.store[self.names[place]], index - self.starts[place]
        return self.features.example(trajectory.frames(start, start + self.length), trajectory, rng)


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
