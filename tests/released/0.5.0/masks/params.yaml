# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.

# With 2, a key that you delete keeps the value that `init` wrote. Without this line, it has the
# value that it had in stagewise 0.3.0.
format_version: 2
# The task to train: that of stages/NAME/task.py.
task: masks
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32
  # On a GPU, let float32 products round to TF32's 3 digits, for speed.
  tf32: false

simulate:
  # Synthetic pictures to draw.
  pictures: 12
  # Their side, in pixels.
  size: 24
  # Seed of the pictures.
  seed: 0

convert:
  # A folder, or an npz or HDF5 file.
  source: data/simulated
  # The pictures' folder or array, or a pattern such as raw/*.tif.
  images: null
  # Likewise for masks. Give both, or neither.
  masks: null
  # Names for the masks' values, as in {background: 0, crack: '#ff0000'}.
  classes: {}
  # The one value to find, or nonzero. Of two classes, null is the rarer.
  foreground: null
  # The value of unlabelled pixels; auto is 255 or -1 among class numbers.
  ignore: auto

patchify:
  # With auto: by folders such as test/, in blocks for slices, or singly.
  split: auto
  # The part of a name that pictures of one split share, as in patient\d+.
  group: null
  # Share of the data for validation.
  valid_share: 0.15
  # Share of the data for testing.
  test_share: 0.2
  # Names for validation, such as [tile_7, day2/*].
  valid: []
  # Names for the test. The rest are for training.
  test: []
  # Side of a square patch, unless all pictures are smaller.
  size: 16
  # Pixels between one possible patch and the next.
  stride: 4
  # Most training patches to keep; validation gets a tenth as many.
  max_patches: 64
  # Most empty patches per one with foreground; null keeps any share.
  empty_ratio: 1.0
  # Seed of the choice of patches. It moves no split.
  seed: 0

model:
  # Flip at random; not if the direction has a meaning.
  flips: true
  # Turn by a random number of right angles.
  turns: true
  # How far brightness and contrast change, in standard deviations.
  brightness: 0.3
  # Channels for each pixel at the finest level.
  width: 2
  # Levels of the U-Net; null halves a patch to 4 to 7 pixels.
  depth: 2

train:
  # Samples in a batch, over all devices together.
  batch_size: 4
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Leave out each epoch's last step if it is short.
  drop_last: false
  # The most passes over the training samples.
  max_epochs: 3
  # Epochs that pass before an early stop.
  min_epochs: 1
  # The most steps. null sets no limit, and auto is 3000 steps or 3 epochs, whichever is more.
  max_steps: null
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # With muon, the hidden layers take orthogonal steps, and the rest AdamW's.
  optimizer: muon
  # The learning rate, at its peak.
  lr: 0.006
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
  load_best: false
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
  threads: 1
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
    train.lr: 0.002..0.03:log
    model.width: [6, 8, 12]
    model.depth: [3, 4, 5]
