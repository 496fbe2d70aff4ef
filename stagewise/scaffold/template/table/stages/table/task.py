"""The task that this project trains. Override a method of the stock task to change it."""

from torch import nn

from stagewise.tasks.table.task import Tables


class ProjectTables(Tables):
    def build_model(self) -> nn.Module:
        """Build the stock network, or any module that maps float32 [row, input] to [row, output].

        A row starts with `self.numbers` scaled numbers. Then it has one code for each count in
        `self.categories`: from 1 to that count, or 0 for a category that train lacked.
        There are `self.outputs` outputs: a logit for each class, or one standardised number.
        `self.settings` is the `model` section of params.yaml.
        """
        return super().build_model()


TASK = ProjectTables
