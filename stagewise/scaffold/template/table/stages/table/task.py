"""The task that this project trains. Override a method of the stock task to change it."""

from torch import nn

from stagewise.tasks.table.task import Tables


class ProjectTables(Tables):
    def build_model(self) -> nn.Module:
        """Build the stock network from `self.settings`, the `model` section of params.yaml."""
        return super().build_model()


TASK = ProjectTables
