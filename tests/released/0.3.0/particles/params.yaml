# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime reruns nothing.

# The task: stages/NAME/task.py.
task: particles
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32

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
  # Seed of the starts.
  seed: 0

convert:
  # A folder with train, valid and test as npz or HDF5, or one such file.
  source: data/simulated
  # Share of train to take, if it has no file.
  valid: 0.1
  # Share of train to take, if it has no file.
  test: 0.1
  # Within which particles interact; null takes metadata.json's, or proposes one.
  radius: null
  # [lower, upper] for each axis; null takes metadata.json's, or the data's.
  bounds: null
  # For each axis; null takes metadata.json's, or looks for jumps.
  periodic: null
  # Types whose motion is given; null is [3], or for LagrangeBench [-1, 1, 2].
  prescribed: null

model:
  # Numbers that describe a particle or a pair.
  latent: 4
  # Rounds of message passing; each reaches one radius.
  steps: 1
  # In each of the small networks.
  hidden_layers: 1
  # Past velocities that the model sees.
  history: 5
  # Random walk on the velocities in training, in standard deviations of the acceleration. It
  # teaches a rollout to mend its own errors.
  noise: 1.0

train:
  # Samples in a batch, over all devices together.
  batch_size: 4
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Most passes over the training samples.
  max_epochs: 12
  # Early stopping waits for this many.
  min_epochs: 1
  # Most steps; null sets no limit.
  max_steps: null
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # AdamW's learning rate, at its peak.
  lr: 0.003
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # AdamW's decay, on matrices and kernels.
  weight_decay: 0.01
  # The rate after warm-up; cosine falls to zero at the last step.
  schedule: cosine
  # Share of the steps in which the rate rises.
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
  # Use only repeatable kernels; matters on GPUs.
  deterministic: false
  # Train through torch.compile.
  compile: false
  # Log the gradient's norm of this order; -1 is off.
  track_grad_norm: -1.0
  # Write a profile to profiles/: simple, advanced or pytorch.
  profiler: null
  # Take one step and validate on one batch.
  fast_dev_run: false
  # Train and validate on this many fixed batches, or this share of them.
  overfit_batches: 0.0
  # Other arguments of Lightning's Trainer.
  trainer_kwargs: {}

evaluate:
  # For the baseline: the acceleration per step along each axis, which is g·dt². Null takes that of
  # the particles seen falling in train.
  gravity: null

runtime:
  # The kind of device; auto is cuda if there is a GPU, and else cpu.
  accelerator: auto
  # Per node: a count, a list of GPU indices, or -1 for all GPUs (one process on a CPU). More than
  # one means DDP.
  devices: -1
  # Machines; more than one needs a launcher.
  num_nodes: 1
  # A command that starts the ranks, such as srun.
  launcher: null
  # Processes per rank that prepare batches.
  workers: 0
  # Time between checkpoints.
  checkpoint_seconds: 60.0
  # Where they go, from the project's root.
  checkpoints_path: checkpoints
  # Checkpoint and fail this long after train starts, as seconds or HH:MM:SS.
  walltime: null
  # Show the progress of training and evaluation.
  progress: true
