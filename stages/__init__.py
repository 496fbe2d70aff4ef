import stages.startup  # noqa: F401
