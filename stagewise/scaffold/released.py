"""What an absent key meant in stagewise 0.3.0, wherever that is not what it means today.

It holds for a params.yaml without `format_version`, and for the settings in any model file. When
a default changes, or a new key changes what a model does, add what held before. A default
that gave a wrong result is not kept.
"""

from collections.abc import Container
from typing import Any

TRAINER = {  # which then had one set of defaults for all tasks
    "batch_size": 16,
    "max_epochs": 5,
    "max_steps": None,
    "lr": 0.006,
    "weight_decay": 0.01,
    "early_stopping": "valid_loss",
    "early_stopping_patience": 3,
    "checkpoints": "valid_loss",
}
RUNTIME = {"threads": None, "workers": 0}  # for every task, a user's own too
REQUEST = {"temperature": 1.0, "max_tokens": 1000, "response_format": {"type": "json_object"}}
ABSENT: dict[str, dict[str, dict[str, Any]]] = {  # by task, section and key
    "particles": {"train": TRAINER},
    "table": {
        "model": {"network": "mlp", "width": 64, "dropout": 0.2, "threshold": 0.5},
        "train": TRAINER | {"optimizer": "adamw"},
    },
    "tags": {
        "convert": {"split": "hash"},
        "augment": {"request": REQUEST},
        "tokenize": {"max_tokens": 512, "min_term_count": 3, "punctuation": False, "prefix": None},
        "model": {"width": 256, "shrinkage": 0},
        "train": TRAINER,
    },
    "xpoint": {
        "simulate": {"sheets": 0},
        "patchify": {"size": 32, "max_patches": 10_000, "empty_ratio": 1.0},
        "model": {"target": "heatmap", "dropout": 0.05}
        | {"denoising": 0, "winding": False, "heatmap_sigma": 1.5}
        | {"noise": 0.25, "noisy_share": 0.5, "correlated_share": 0},
        "train": TRAINER | {"optimizer": "adamw"},
        "evaluate": {"main": "f1"},
    },
}


def released_defaults(task: str, section: str, keys: Container[str]) -> dict[str, Any]:
    """Look up a section, for those of its keys that a project's own code still has."""
    absent = ({"runtime": RUNTIME} | ABSENT.get(task, {})).get(section, {})
    return {key: it for key, it in absent.items() if key in keys}
