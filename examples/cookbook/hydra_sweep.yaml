width: 32
epochs: 3
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.01
name: width-${width}
