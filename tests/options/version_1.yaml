# Every later tcjit must read this file as it is.
version: 1
sizes: {M: 64, K: 32, N: 48}
tuner: {gpus: [0, 1], budget: 60, pop_size: 32, generations: 10, seed: 0}
precision: {tf32: false, fast_math: false}
schedule: {unroll: true}
tuned:
- name: matmul
  program: 'afd0890e6fb944b6'
  names: [M, K, A, N, B, C, m, n, k]
  inputs: ['float32[64,32]', 'float32[32,48]']
  precision: []
  target: cuda
  device: NVIDIA H100 80GB HBM3
  default_us: 3.0
  best_us: 2.5
  schedule:
    C:
      threads: {m: 4, n: 6, k: 1}
      repeat: {m: 1, n: 2, k: 8}
      width: {m: 4, n: 4, k: 1}
      lanes: n
      shared: {A: m, B: false}
      double_buffer: true
      unroll: true
      split: 1
      resident_blocks: 3
- name: matmul
  program: 'afd0890e6fb944b6'
  names: [M, K, A, N, B, C, m, n, k]
  inputs: ['float32[64,32]', 'float32[32,48]']
  precision: []
  target: cpu
  device: CPU (znver5)
  default_us: 5.0
  best_us: 4.0
  schedule:
    C:
      repeat: {m: 1, n: 1, k: 2}
      width: {m: 4, n: 16, k: 1}
      lanes: n
      unroll: true
      split: 1
