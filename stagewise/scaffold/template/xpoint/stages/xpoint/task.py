"""The task that this project trains. Override a method of the stock task to change it."""

from torch import nn

from stagewise.tasks.xpoint.task import XPoints


class ProjectXPoints(XPoints):
    def build_model(self) -> nn.Module:
        """Build the stock network from `self.settings`, the `model` section of params.yaml.

        Your own takes frames of any size. For `target: heatmap` and `mask`, it maps Bx, By and Jz
        (batch, 3, nx, ny) to logits (batch, nx, ny). For `field`, it has the `forward` of
        stagewise.tasks.xpoint.model.restorer.Restorer.
        """
        return super().build_model()


TASK = ProjectXPoints
