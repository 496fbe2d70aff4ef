# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.

# The version of this file's format.
format_version: 2
# The task to train: that of stages/NAME/task.py.
task: xpoint
# Seed of training. Data preparation has seeds of its own.
seed: 0
# Numbers for the folds of a cross-validation, such as [0, 1, 2, 3, 4]. Each trains one more model,
# and a report then judges by all the data.
folds: []

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32
  # On a GPU, let float32 products round to TF32's 3 digits, for speed.
  tf32: false

simulate:
  # Runs of turbulence, each from its own random start.
  runs: 60
  # Runs of current sheets with plasmoids, beside those.
  sheets: 16
  # Frames saved from each run.
  frames: 4
  # Time between frames, in Alfvén units.
  interval: 0.2
  # Side of the grid that the equations are solved on.
  modes: 128
  # Side of the saved frames, in cells.
  size: 256
  # Eddies across the box at the start; runs vary by 30% around it.
  wavenumber: 6.2
  # Resistivity and viscosity.
  diffusivity: 0.008
  # Seed of the initial conditions.
  seed: 0

convert:
  # A file, or a folder whose sub-folders are runs.
  source: data/simulated
  # Read only files whose name, or path below the source, matches this.
  pattern: '*'
  # Read only these frame numbers, such as 2-10 or 50-.
  frames: null
  # The periodic axes; auto detects them for each run.
  periodic: auto
  # What the file calls its arrays, such as bx=B1,by=B2,x=xc or psi=flux.
  names: {}
  # The file's two axes and components of B, which become x and y.
  plane: auto
  # How the arrays are indexed: yx for [y, x], as from Fortran.
  order: auto
  # B lies on the cells' faces, Bx at (i, j+½) and By at (i+½, j), even if its divergence does not
  # show that.
  staggered: false
  # Ghost cells to leave out on every side.
  ghosts: 0
  # Other fields, such as Ez, to store or to give at each point.
  sample: []
  # Samples per cell and axis of modal data; 1 is the cell average.
  subcells: 1
  # The basis of modal Gkeyll files that do not state theirs.
  basis: serendipity
  # The order of modal Gkeyll files that do not state theirs.
  poly_order: null

label:
  # Your own points: a CSV file, a folder of them, or reconClassifier's cache. While the default
  # folder is empty, the finder labels.
  points: data/points
  # Take noise off B first: auto, which leaves clean frames as they are, or the width in cells of
  # the narrowest structures to keep. 0 gives the raw nulls.
  denoise: auto
  # Keep only the points with this much flux of their own, as a share of the range of ψ. Try 0.01.
  min_depth: null

patchify:
  # Share of the data for validation.
  valid_share: 0.15
  # Share of the data for testing.
  test_share: 0.2
  # Frames left unused between two splits of one run.
  gap: 1
  # The runs or frames to train on, such as [run_1*, 2-10, run_7:5-]. By default they are all that
  # valid and test leave.
  train: []
  # The runs or frames for validation, written like patchify.train.
  valid: []
  # The runs or frames for the test. Name both valid and test, or neither.
  test: []
  # Leave out frames that repeat another's field; false keeps them.
  drop_twins: true
  # Side of a square patch, in cells; null is 64, or what fits.
  size: null
  # Cells between one possible patch and the next.
  stride: 4
  # Most training patches to keep; validation gets a tenth as many.
  max_patches: 5600
  # Empty patches kept per patch with an X-point; null does not balance.
  empty_ratio: 0.25
  # Seed of the choice of patches. It moves no split.
  seed: 0

model:
  # Restore B for the finder; or learn the labels, as Gaussians by cross-entropy or as squares by
  # Dice loss.
  target: field
  # Channels for each cell at the finest level.
  width: 8
  # Levels of the U-Net, the coarsest included.
  depth: 3
  # Share of the coarsest channels dropped.
  dropout: 0.0
  # Augment with the eight flips and turns, and with the sign of ψ.
  symmetries: true
  # Strongest noise on B in training, as a share of B's rms.
  noise: 0.4
  # Share of the noisy samples whose noise is not white.
  correlated_share: 0.75
  # The widest Gaussian that smooths the noise of those samples, in cells.
  noise_length: 1.5
  # For heatmap and mask: share of the samples that get noise.
  noisy_share: 0.7
  # For heatmap and mask: width in cells of the filter ahead of the network; 0 is a plain Gaussian
  # of 1.5 cells.
  denoising: 4.0
  # For heatmap and mask: show the network the cells that B winds around.
  winding: true
  # Sigma of a heatmap, in cells.
  heatmap_sigma: 1.0
  # Side of a mask's square, in cells.
  mask_size: 9

train:
  # Samples in a batch, over all devices together.
  batch_size: 8
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Leave out each epoch's last step if it is short.
  drop_last: false
  # The most passes over the training samples.
  max_epochs: 2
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
  lr: 0.004
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # The decay of matrices and kernels.
  weight_decay: 0.01
  # The rate after warm-up; cosine and linear fall to zero at the end.
  schedule: linear
  # Share of the steps that warm the rate up.
  warmup: 0.05
  # Largest norm of the gradient; 0 does not clip.
  gradient_clip_val: 1.0
  # Stop when this metric no longer improves; null never stops early.
  early_stopping: valid_loss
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
  main: noisy.f1
  # The share of the main metric's value that may be lost and count as no loss.
  tolerance: 0.005
  # Whether git and reports get test samples and their names; auto allows only synthetic ones.
  # Otherwise they go to metrics/private.
  examples: auto
  # Score the best classical method beside the model.
  rival: true
  # Cells within which a point counts as found.
  radius: 5.0
  # Noise on B for the `noisy` and `pic` metrics, as a share of B's rms.
  noise: 0.15
  # Sigma in cells that smooths the `noisy` noise; 0 leaves it white.
  noise_length: 0.0

runtime:
  # The kind of device; auto is cuda if there is a GPU, and else cpu.
  accelerator: auto
  # Per node: a count, a list of GPU indices, or -1 for all the GPUs that a batch can feed (one
  # process on a CPU). More than one means DDP.
  devices: -1
  # Number of machines; several need a launcher.
  num_nodes: 1
  # A command that starts the ranks, such as srun.
  launcher: null
  # Threads per rank that compute; null shares out the cores, as far as the task can use them.
  threads: null
  # Processes per rank that prepare batches; auto takes the cores that do not compute, up to 16.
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
    train.lr: 0.001..0.016:log
    train.weight_decay: 0.001..0.3:log
    train.batch_size: [4, 8, 16]
    model.width: [6, 8, 12]
