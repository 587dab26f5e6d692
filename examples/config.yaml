out: runs/digits
seed: 0
width: 64
epochs: 10
batch_size: 64
lr: 0.01
