"""The task that this project trains. Override a method of the stock task to change it."""

from torch import nn

from stagewise.tasks.particles.task import Particles


class ProjectParticles(Particles):
    def build_model(self) -> nn.Module:
        """Build the stock network from `self.settings`, the `model` section of params.yaml.

        Any other network will do if it takes a graph, and gives scaled accelerations (particles,
        self.features.scene.dim). The graph has `nodes` (particles, self.features.per_node), `edges`
        (edges, self.features.per_edge), and `pairs` (2, edges): each edge's sender and receiver.
        """
        return super().build_model()


TASK = ProjectParticles
