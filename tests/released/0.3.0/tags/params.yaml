# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime reruns nothing.

# The task: stages/NAME/task.py.
task: tags
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32

simulate:
  # Synthetic documents to write.
  documents: 60
  # Tags; a few are common and most rare.
  labels: 3
  # Words in a document, on average.
  words: 20
  # Seed of the corpus.
  seed: 0

convert:
  # A JSON, CSV or TSV file, or a folder of them. Files named train, valid and test keep that split.
  source: data/simulated.json
  # The field with a document's id; failing that, `id`, or the text's hash.
  id: pmid
  # The fields with its text, a title first.
  text: [title, abstractText]
  # The field with its tags.
  labels: meshMajor
  # Between tags that come as one text.
  separator: ;
  # The field with its year or date.
  year: year
  # Where a JSON object has its records, such as response.docs; null finds it.
  key: null
  # Put broken records in a file, instead of stopping.
  set_aside: false
  # Keep only these years, such as 2016-2020 or 2016-.
  years: null
  # If any, keep only documents with one of these tags.
  tags: []
  # By a hash of the id, or by year.
  split: hash
  # By hash: the share for validation.
  valid: 0.1
  # By hash: the share for testing.
  test: 0.1
  # By year: the first year of validation.
  valid_from: null
  # By year: the first year of testing.
  test_from: null

augment:
  # The language model. null switches augment off.
  model: null
  # An OpenAI-compatible endpoint; null is OpenAI's. The key is $OPENAI_API_KEY.
  base_url: null
  # Further fields of each request, as the endpoint names them.
  request: {max_tokens: 1000, response_format: {type: json_object}, temperature: 1.0}
  # Calls at once.
  concurrency: 1
  # null sets no pace.
  requests_per_minute: null
  # Of a call that fails or meets a rate limit.
  retries: 5
  # Seconds to wait for a reply.
  timeout: 300.0
  # Tags to write per_tag new documents for.
  tags: []
  # New documents for each of those tags.
  per_tag: 10
  # Top up every tag with fewer documents to this.
  min_examples: 0
  # A file with $tag, $tags and $examples.
  prompt: prompt.txt
  # Real training documents in a prompt.
  examples: 2
  # The most documents to ask for; the rarest tags go first.
  max_calls: 200

tokenize:
  # Keep only the most frequent labels.
  max_labels: null
  # Training documents that a label needs.
  min_label_count: 1
  # A text is cut after this many words, or an encoder's tokens.
  max_tokens: 512
  # A Hugging Face encoder's name or folder; null is the bag of terms.
  encoder: null
  # For the bag: the most frequent words and word pairs to keep.
  max_terms: 60
  # For the bag: documents that a term needs.
  min_term_count: 3

model:
  # For the bag: the size of a term's vector.
  width: 4
  # For the bag: the share of terms hidden in training.
  term_dropout: 0.2
  # Before the layer that scores the labels.
  dropout: 0.3
  # For an encoder: train all of it, none of it, or only its biases.
  backbone: trained
  # For an encoder: its learning rate as a share of train.lr.
  backbone_lr: 0.03
  # Tuned on validation: one for the best micro F1, or one for each label.
  thresholds: one

train:
  # Samples in a batch, over all devices together.
  batch_size: 8
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Most passes over the training samples.
  max_epochs: 8
  # Early stopping waits for this many.
  min_epochs: 1
  # Most steps; null sets no limit.
  max_steps: null
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # AdamW's learning rate, at its peak.
  lr: 0.03
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # AdamW's decay, on matrices and kernels.
  weight_decay: 0.2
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
  checkpoints: valid_f1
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
