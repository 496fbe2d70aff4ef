task: ring
seed: 0
amp: {dtype: float32}
model: {width: 64}
train: {batch_size: 64, max_epochs: 10, max_steps: null, lr: 0.001}
runtime: {devices: -1}
