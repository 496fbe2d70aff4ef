# Edit a value and run `dvc repro`, or try one with `dvc exp run -S train.lr=0.001`.
# A section reruns the stage of its name and what follows from it; seed, amp and model rerun train,
# and runtime and tune rerun nothing.

# With 2, a key that you delete keeps the value that `init` wrote. Without this line, it has the
# value that it had in stagewise 0.3.0.
format_version: 2
# The task to train: that of stages/NAME/task.py.
task: tags
# Seed of training. Data preparation has seeds of its own.
seed: 0

amp:
  # What the network computes in; its weights stay float32.
  dtype: float32
  # On a GPU, let float32 products round to TF32's 3 digits, for speed.
  tf32: false

simulate:
  # Synthetic documents to write.
  documents: 60
  # Number of tags; most of them are rare.
  labels: 3
  # Words in a document, on average.
  words: 20
  # Seed of the corpus.
  seed: 0

convert:
  # A JSON, CSV, TSV, Parquet or xlsx file, or a folder of them. Files named train, valid and test
  # keep that split.
  source: data/simulated.json
  # The field with a document's id; failing that, `id`, or the text's hash.
  id: pmid
  # The fields with its text, a title first.
  text: [title, abstractText]
  # The field with its tags, or a list of fields that each say 0 or 1 for one tag. There * matches
  # any letters.
  labels: meshMajor
  # The text that separates tags in a cell.
  separator: ;
  # For tags as a vector of 0 and 1: true numbers them from 0, and a list names them.
  vectors: false
  # More ways to say that nobody tagged a document, such as None.
  missing: []
  # Tags that would count as missing in a CSV file, such as NA.
  not_missing: []
  # The field with its year or date.
  year: year
  # Where a JSON object has its records, such as response.docs; null finds it.
  key: null
  # For a file without a header: false numbers its columns from 1, and a list names them.
  header: true
  # Whether \" stands for a quotation mark in CSV, as Spark writes it.
  backslashes: false
  # Put broken records in a file, instead of stopping.
  set_aside: false
  # Of records with one id, keep the first, or merge their tags, as for a row per document and tag.
  repeated_ids: first
  # Keep only these years, such as 2016-2020 or 2016-.
  years: null
  # If any, keep only documents with one of these tags.
  tags: []
  # Split by a hash of the text, which keeps copies together, by one of the id, or by year.
  split: text
  # Share for validation, unless split by year.
  valid: 0.1
  # Share for testing, unless split by year.
  test: 0.1
  # First year of validation, if split by year.
  valid_from: null
  # First year of testing, if split by year.
  test_from: null

augment:
  # The language model. null switches augment off.
  model: null
  # An OpenAI-compatible endpoint; null is OpenAI's. The key is $OPENAI_API_KEY.
  base_url: null
  # Further fields of each request, as the endpoint names them.
  request: {max_completion_tokens: 4000, response_format: {type: json_object}, temperature: 1.0}
  # The most calls to make at once.
  concurrency: 1
  # The most calls in a minute; null sets no limit.
  requests_per_minute: null
  # Times to repeat a failed or rate-limited call.
  retries: 5
  # Seconds to wait for a reply.
  timeout: 300.0
  # Tags to write per_tag new documents for.
  tags: []
  # New documents for each of those tags.
  per_tag: 10
  # Top every tag up to this many documents.
  min_examples: 0
  # The file with the prompt, which may use $tag, $tags and $examples.
  prompt: prompt.txt
  # Real training documents in a prompt.
  examples: 2
  # The most documents to ask for; the rarest tags go first.
  max_calls: 200

tokenize:
  # Keep only this many frequent labels.
  max_labels: null
  # Training documents that a label needs.
  min_label_count: 1
  # A text is cut after this many words, or an encoder's tokens.
  max_tokens: 1024
  # A Hugging Face encoder's name or folder; null is the bag of terms.
  encoder: null
  # The encoder's commit, tag or branch; null is its latest.
  encoder_revision: null
  # For the bag: how many of the most frequent terms to keep.
  max_terms: 60
  # For the bag: documents that a term needs.
  min_term_count: 2
  # For the bag: count marks and emoji as words.
  punctuation: true
  # For the bag: this many first letters of a word are a term too.
  prefix: 5

model:
  # For the bag: the size of a term's vector.
  width: 4
  # For the bag: the share of terms hidden in training.
  term_dropout: 0.2
  # For the bag: a term in this many documents counts half.
  shrinkage: 10.0
  # Dropout before the labels are scored.
  dropout: 0.3
  # For an encoder: train all of it, none of it, or only its biases.
  backbone: trained
  # For an encoder: its learning rate as a share of train.lr.
  backbone_lr: 0.03
  # Tune on validation one threshold for the best micro F1, or one per label.
  thresholds: one

train:
  # Samples in a batch, over all devices together.
  batch_size: 8
  # Batches that make one step.
  accumulate_grad_batches: 1
  # Leave out each epoch's last step if it is short.
  drop_last: false
  # The most passes over the training samples.
  max_epochs: 15
  # Epochs that pass before an early stop.
  min_epochs: 1
  # The most steps. null sets no limit, and auto is 3000 steps or 3 epochs, whichever is more.
  max_steps: 60
  # Finish after this much training, resumes included: seconds or HH:MM:SS.
  max_time: null
  # Epochs between validations.
  check_val_every_n_epoch: 1
  # With muon, the hidden layers take orthogonal steps, and the rest AdamW's.
  optimizer: adamw
  # The learning rate, at its peak.
  lr: 0.03
  # Replace lr by the learning-rate finder's.
  auto_lr_find: false
  # The decay of matrices and kernels.
  weight_decay: 0.2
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
  checkpoints: valid_f1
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
    train.lr: 0.001..0.01:log
    train.weight_decay: 0.01..1:log
    model.dropout: 0..0.6
