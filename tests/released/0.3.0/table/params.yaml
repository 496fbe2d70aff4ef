# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime reruns nothing.

# The task: stages/NAME/task.py.
task: table
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32

simulate:
  # Synthetic rows to write.
  rows: 120
  # Seed of the table.
  seed: 0

convert:
  # A CSV, TSV, Parquet, JSON Lines or xlsx file.
  source: data/simulated.csv
  # The column to predict: a category is classified, and a number regressed.
  target: target
  # Overrides by column, such as {zip: category}: number, category, date or ignored.
  types: {}
  # Of an xlsx file; null is the first with the target.
  sheet: null
  # More ways to write a missing value, such as -999.
  missing: []
  # The decimal mark.
  decimal: auto
  # How to read 01/02/2024.
  dates: auto
  # The most frequent that a column keeps; the rest count as unseen.
  max_categories: 1000
  # Share of the rows for validation.
  valid: 0.15
  # Share of the rows for the test.
  test: 0.15
  # Split by this column, such as a patient, so that none is in two splits.
  group: null
  # Split by this column, with the latest as the test.
  time: null
  # A column that says train, valid or test.
  split: null
  # Undersample train: no class keeps over this many times the rarest.
  balance: null
  # Seed of the stratified split and of undersampling.
  seed: 0

model:
  # Numbers in each layer.
  width: 4
  # Residual blocks, of two layers each.
  blocks: 1
  # Numbers that stand for a category.
  embedding: 8
  # Within each block.
  dropout: 0.2

train:
  # Samples in a batch, over all devices together.
  batch_size: 16
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Most passes over the training samples.
  max_epochs: 8
  # Early stopping waits for this many.
  min_epochs: 1
  # Most steps; null sets no limit.
  max_steps: 20000
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # AdamW's learning rate, at its peak.
  lr: 0.03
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
  early_stopping: valid_loss
  # Which way is better: min, max or auto.
  early_stopping_mode: auto
  # Validations to wait for a gain.
  early_stopping_patience: 20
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
