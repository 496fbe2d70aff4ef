import stages  # noqa: F401  (first, so that torch's threads wait here as they do in a stage)
