"""Windows of frames as the graphs that the network takes. Differences are taken in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from stagewise.core.console import UserError, counted, listed, warn
from stagewise.core.params import Section
from stagewise.tasks.particles.scene import Scene
from stagewise.tasks.particles.trajectories import Array, Store, Trajectory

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
    """Turns frames into a network's scaled inputs and targets, and its outputs back again."""

    def __init__(self, scene: Scene, settings: Model) -> None:
        self.scene, self.history, self.position = scene, settings.history, settings.position
        typical = np.sqrt(np.mean(np.square(scene.acc_std))) or np.abs(scene.acc_mean).max()
        self.noise = settings.noise * typical
        floor = max(self.noise, typical / 1000)  # for an axis along which nothing happens
        self.velocity_scale = np.hypot(scene.vel_std, floor)
        self.acceleration_scale = np.hypot(scene.acc_std, floor)
        # Neighbours' velocities differ by less than a velocity, and more than an acceleration.
        self.slip_scale = np.sqrt(self.velocity_scale.max() * self.acceleration_scale.max())

    @property
    def per_node(self) -> int:
        scene = self.scene
        walls = 2 * int((~scene.box.periodic).sum())
        material = 1 if scene.material_std else 0
        waves = 2 * len(HARMONICS) * scene.dim if self.position else 0
        return self.history * scene.dim + walls + len(scene.particle_types) + material + waves

    @property
    def per_edge(self) -> int:
        return 2 * self.scene.dim + 1

    def graph(self, frames: Array, trajectory: Trajectory) -> Graph:
        """Build the graph of the last of `history + 1` frames of a trajectory."""
        scene, box, radius = self.scene, self.scene.box, self.scene.default_connectivity_radius
        now, velocities = frames[-1], box.velocities(frames)
        nodes = [
            (velocities[-1] - scene.vel_mean) / self.velocity_scale,
            *np.diff(velocities, axis=0) / self.acceleration_scale,
            np.clip(box.to_walls(now) / radius, -WALL_REACH, WALL_REACH) - WALL_REACH,
            np.equal.outer(trajectory.types, scene.particle_types),
        ]
        if scene.material_std and trajectory.material is not None:
            material = trajectory.material.astype(float)
            nodes.append((material - scene.material_mean) / scene.material_std)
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
        box, free, seen = self.scene.box, self.scene.free(trajectory.types), frames[:-1].copy()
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
    """List the trajectories that have a frame to predict."""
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
