# Before a stage starts, this checks that the installed packages are the pinned ones. When the stage
# ends, it checks that the stage's deps in dvc.yaml cover the files that it imported.
from stagewise import guard_stage

guard_stage()
