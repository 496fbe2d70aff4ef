# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime reruns nothing.

# The task: stages/NAME/task.py.
task: xpoint
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32

simulate:
  # Independent runs, each from its own random start.
  runs: 3
  # Frames saved from each run.
  frames: 1
  # Time between frames; the box takes 2π to cross.
  interval: 0.2
  # Side of the grid that the equations are solved on.
  modes: 24
  # Side of the saved frames, in cells.
  size: 24
  # Eddies across the box at the start; runs vary by 30% around it.
  wavenumber: 2.5
  # Resistivity and viscosity.
  diffusivity: 0.008
  # Seed of the starts.
  seed: 0

convert:
  # A file or a folder; a sub-folder is a run.
  source: data/simulated
  # Read only files whose name, or path below the source, matches this.
  pattern: '*'
  # Read only these frame numbers, such as 2-10 or 50-.
  frames: null
  # The periodic axes; auto detects them for each run.
  periodic: auto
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

patchify:
  # Share of the data for validation.
  valid_share: 0.15
  # Share of the data for testing.
  test_share: 0.2
  # Frames left unused between two splits of one run.
  gap: 1
  # Name the split yourself: runs, frames or both, as [run_1*, 2-10, run_7:5-].
  train: []
  # As train, which defaults to all that is left.
  valid: []
  # As train; name valid and test, or neither.
  test: []
  # Side of a square patch, in cells; null is 64, or what fits.
  size: 8
  # Cells between one possible patch and the next.
  stride: 4
  # Most training patches to keep; validation gets a tenth as many.
  max_patches: 48
  # Empty patches kept per patch with an X-point; null does not balance.
  empty_ratio: 0.25
  # Seed of the choice of patches. It moves no split.
  seed: 0

model:
  # Channels at full resolution; each level doubles them.
  width: 2
  # Levels of the U-Net, the coarsest included.
  depth: 2
  # Share of the coarsest channels dropped.
  dropout: 0.05
  # Width in cells of the filter that takes noise off B ahead of the network; 0 is a plain Gaussian
  # of 1.5 cells.
  denoising: 4.0
  # Show the network the cells that B winds around, where it is quiet.
  winding: true
  # Gaussians with cross-entropy, or squares with per-sample Dice loss.
  target: heatmap
  # Width of a Gaussian, in cells.
  heatmap_sigma: 1.0
  # Side of a square, in cells.
  mask_size: 9
  # Augment with the eight flips and turns, and with the sign of ψ.
  symmetries: true
  # Strongest noise on B in training, as a share of B's rms.
  noise: 0.4
  # Share of the samples that get noise.
  noisy_share: 0.7
  # Share of the noisy samples whose noise is not white.
  correlated_share: 0.25
  # Their noise is smoothed by a Gaussian up to this wide, in cells.
  noise_length: 1.5

train:
  # Samples in a batch, over all devices together.
  batch_size: 8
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
  lr: 0.01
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
  # Cells within which a point counts as found.
  radius: 5.0
  # Noise on B for the `noisy` metrics, as a share of B's rms.
  noise: 0.15
  # Width of the Gaussian that smooths it, in cells; 0 is white.
  noise_length: 0.0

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
