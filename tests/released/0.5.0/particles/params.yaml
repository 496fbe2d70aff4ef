# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.

# With 2, a key that you delete keeps the value that `init` wrote. Without this line, it has the
# value that it had in stagewise 0.3.0.
format_version: 2
# The task to train: that of stages/NAME/task.py.
task: particles
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32
  # On a GPU, let float32 products round to TF32's 3 digits, for speed.
  tf32: false

simulate:
  # Trajectories to train on.
  train: 2
  # Trajectories to validate on.
  valid: 1
  # Trajectories to test on.
  test: 1
  # Frames of each trajectory.
  steps: 12
  # Seconds between frames.
  interval: 0.008
  # Cells along the box of 1 m; each starts with four particles.
  cells: 8
  # Seed of the initial conditions.
  seed: 0

convert:
  # A folder with train, valid and test as npz or HDF5, or one such file.
  source: data/simulated
  # Share of train for a missing valid file.
  valid: 0.1
  # Share of train for a missing test file.
  test: 0.1
  # The distance within which particles interact; null takes metadata.json's, or proposes one.
  radius: null
  # Each axis's [lower, upper]; null takes metadata.json's, or the data's.
  bounds: null
  # Whether each axis is periodic; null asks metadata.json, or the data.
  periodic: null
  # Types whose motion is given; null is [3], or for LagrangeBench [-1, 1, 2].
  prescribed: null

model:
  # Size of a particle's or a pair's latent vector.
  latent: 4
  # Rounds of message passing; each reaches one radius.
  steps: 1
  # Hidden layers in each small network.
  hidden_layers: 1
  # Past velocities that the model sees.
  history: 5
  # Random walk on the velocities in training, in standard deviations of the acceleration. It
  # teaches a rollout to mend its own errors.
  noise: 1.0
  # Show the model where each particle is, so that it can learn a force that varies with place.
  position: false

train:
  # Samples in a batch, over all devices together.
  batch_size: 4
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Leave out each epoch's last step if it is short.
  drop_last: false
  # The most passes over the training samples.
  max_epochs: 12
  # Epochs that pass before an early stop.
  min_epochs: 1
  # The most steps. null sets no limit, and auto is 3000 steps or 3 epochs, whichever is more.
  max_steps: null
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # With muon, the hidden layers take orthogonal steps, and the rest AdamW's.
  optimizer: adamw
  # The learning rate, at its peak.
  lr: 0.003
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # The decay of matrices and kernels.
  weight_decay: 0.01
  # The rate after warm-up; cosine falls to zero at the last step.
  schedule: cosine
  # Share of the steps that warm the rate up.
  warmup: 0.05
  # Largest norm of the gradient; 0 does not clip.
  gradient_clip_val: 1.0
  # Stop when this metric no longer improves; null never stops early.
  early_stopping: null
  # Which way is better: min, max or auto.
  early_stopping_mode: auto
  # Validations to wait for a gain.
  early_stopping_patience: 3
  # The least gain that counts.
  early_stopping_min_delta: 0.0
  # The metric that ranks the epochs; null ranks none.
  checkpoints: valid_loss
  # Which way is better: min, max or auto.
  checkpoints_mode: auto
  # If above 1, keep that many of the best epochs as model files.
  checkpoints_save_top_k: 1
  # End with the best epoch's weights, not the last's.
  load_best: true
  # A model file to start from. The default, an empty folder, stands for none.
  init_from: data/init_from
  # Use only repeatable kernels, also to evaluate and predict; for GPUs.
  deterministic: false
  # Train through torch.compile.
  compile: false
  # Log this norm of the gradient; -1 is off.
  track_grad_norm: -1.0
  # Write a profile to profiles/: simple, advanced or pytorch.
  profiler: null
  # Take one step and validate on one batch.
  fast_dev_run: false
  # Train and validate on this many fixed batches, or this share of them.
  overfit_batches: 0.0
  # More arguments of Lightning's Trainer.
  trainer_kwargs: {}

evaluate:
  # The metric that `report --check` judges.
  main: rollout_mse
  # For the baseline: the acceleration per step along each axis, which is g·dt². Null takes that of
  # the particles seen falling in train.
  gravity: null

runtime:
  # The kind of device; auto is cuda if there is a GPU, and else cpu.
  accelerator: auto
  # Per node: a count, a list of GPU indices, or -1 for all GPUs (one process on a CPU). More than
  # one means DDP.
  devices: -1
  # Number of machines; several need a launcher.
  num_nodes: 1
  # A command that starts the ranks, such as srun.
  launcher: null
  # Threads per rank that compute; null shares out the cores, as far as the task can use them.
  threads: null
  # Processes per rank that prepare batches; auto takes the cores that do not compute, up to 8.
  workers: auto
  # Seconds between checkpoints.
  checkpoint_seconds: 60.0
  # The folder for checkpoints, from the project's root.
  checkpoints_path: checkpoints
  # Checkpoint and fail this long after train starts, as seconds or HH:MM:SS.
  walltime: null
  # Show the progress of training and evaluation.
  progress: true
  # Also log training, under logs/: dvclive, tensorboard, mlflow, or a Lightning logger's class,
  # such as CSVLogger or my_package.MyLogger.
  logger: null
  # More arguments of that logger.
  logger_kwargs: {}

tune:
  # Trainings to try; the first has today's values.
  trials: 20
  # The validation metric to judge by; null is that of train.checkpoints.
  metric: null
  # For keys of model, train and amp: LOW..HIGH, LOW..HIGH:log, or a list of choices. Without any,
  # the task's own are searched.
  space:
    train.lr: 0.0005..0.01:log
    train.batch_size: [2, 4, 8]
    model.latent: [24, 32, 48]
    model.steps: 3..6
