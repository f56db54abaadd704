version: 1
precision: {fast_math: true}
tuned:
- name: scores
  program: 7ab95ff16425d7a5
  names: [N, D, x, M, c, y, s, n, m, d]
  inputs: ['float32[257..512,8]', 'float32[200,8]']
  precision: [fast_math]
  target: cpu
  device: CPU (znver3)
  default_us: 71.66
  best_us: 69.93
  schedule:
    y:
      repeat: {n: 1, m: 1, d: 1}
      width: {n: 12, m: 8, d: 1}
      lanes: m
      unroll: false
      reuse: false
      pack: false
      tiles: 1
      split: 1
- name: scores_grad
  program: 52689bdc36576e4b
  names: [N, D, x, M, c, dy, dx, dc, s, n, m, d, ds, dx_sum, dc_sum]
  inputs: ['float32[257..512,8]', 'float32[200,8]', 'float32[257..512]']
  precision: [fast_math]
  target: cpu
  device: CPU (znver3)
  default_us: 158.95
  best_us: 158.95
  schedule:
    dx.recompute:
      repeat: {n: 1, d: 1, m: 100}
      width: {n: 8, d: 8, m: 1}
      lanes: n
      unroll: false
      reuse: false
      pack: false
      tiles: 1
      split: 1
      inner:
        repeat: {m: 1, n: 1, d: 1}
        width: {m: 10, n: 8, d: 1}
        lanes: n
        unroll: false
        reuse: x
        pack: true
        tiles: 10
    dc.recompute:
      repeat: {m: 1, d: 1, n: 128}
      width: {m: 8, d: 8, n: 1}
      lanes: m
      unroll: false
      reuse: false
      pack: false
      tiles: 1
      split: 1
      inner:
        repeat: {n: 1, m: 1, d: 1}
        width: {n: 12, m: 8, d: 1}
        lanes: m
        unroll: false
        reuse: c
        pack: true
        tiles: 11
