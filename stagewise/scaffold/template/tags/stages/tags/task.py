"""The task that this project trains. Override a method of the stock task to change it."""

from torch import nn

from stagewise.tasks.tags.task import Tags


class ProjectTags(Tags):
    def build_model(self) -> nn.Module:
        """Build the stock network from `self.settings`, the `model` section of params.yaml.

        A network of your own is called as `model(tokens, counts)`. Both are [text, place]:

        - `tokens` are integers below `self.vocabulary.tokenizer.size`. They are a text's distinct
          terms or, with `tokenize.encoder`, its tokens in order.
        - `counts` are floats that say how often the text has each, and are 0 for padding.

        It returns margins [text, label], for the labels in `self.vocabulary.labels`. The loss
        pushes those of true tags to 1 or more, and the others to −1 or less.
        """
        return super().build_model()


TASK = ProjectTags
