# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.

# With 2, a key that you delete keeps the value that `init` wrote. Without this line, it has the
# value that it had in stagewise 0.3.0.
format_version: 2
# The task to train: that of stages/NAME/task.py.
task: table
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32
  # On a GPU, let float32 products round to TF32's 3 digits, for speed.
  tf32: false

simulate:
  # Synthetic rows to write.
  rows: 120
  # Seed of the table.
  seed: 0

convert:
  # A CSV, TSV, Parquet, JSON or xlsx file, or a folder of a table's parts.
  source: data/simulated.csv
  # The column to predict: a category is classified, and a number regressed.
  target: target
  # Overrides by column, such as {zip: category}: number, category, date or ignored.
  types: {}
  # The xlsx sheet; null is the first that fits.
  sheet: null
  # For a file without a header: false numbers its columns from 1, and a list names them.
  header: true
  # Whether \" stands for a quotation mark in CSV, as Spark writes it.
  backslashes: false
  # More ways to write a missing value, such as -999.
  missing: []
  # Categories that would count as missing in a text file, such as NA.
  not_missing: []
  # The decimal mark.
  decimal: auto
  # Whether 01/02/2024 has its day or its month first; auto looks at the data.
  dates: auto
  # Categories that a column keeps; rarer ones count as unseen.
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
  # In the stratified split, keep rows with the same inputs on one side.
  group_twins: true
  # Of two classes, the one to be found; null is the rarer in train.
  positive: null
  # Undersample train: no class keeps over this many times the rarest.
  balance: null
  # Seed of the stratified split and of undersampling.
  seed: 0

model:
  # Members that share an MLP and embed each number, or one plain MLP.
  network: ensemble
  # Units in each hidden layer.
  width: 4
  # The ensemble's hidden layers, or the MLP's residual pairs of layers.
  blocks: 1
  # Size of each column's embedding.
  embedding: 8
  # Share of the hidden units to drop.
  dropout: 0.1
  # For the ensemble: how many members it has.
  members: 2
  # For the ensemble: the most pieces that a number's range is cut into.
  bins: 4
  # For two classes: the probability from which a row is positive, or what to choose it for on
  # validation; auto is f1 if a class is below 20%, and else accuracy.
  threshold: auto

train:
  # Samples in a batch, over all devices together.
  batch_size: 16
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Leave out each epoch's last step if it is short.
  drop_last: false
  # The most passes over the training samples.
  max_epochs: 100
  # Epochs that pass before an early stop.
  min_epochs: 1
  # The most steps. null sets no limit, and auto is 3000 steps or 3 epochs, whichever is more.
  max_steps: 60
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # With muon, the hidden layers take orthogonal steps, and the rest AdamW's.
  optimizer: muon
  # The learning rate, at its peak.
  lr: 0.03
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # The decay of matrices and kernels.
  weight_decay: 0.05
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
  early_stopping_patience: 25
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
  # The metric that `report --check` judges; null is the task's first.
  main: null
  # Also fit and score the best simple method.
  rival: true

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
    train.lr: 0.001..0.02:log
    train.weight_decay: 0.005..0.5:log
    model.width: [64, 128, 192]
    model.dropout: 0..0.4
    model.bins: [4, 16, 48, 128]
