# tcjit tune examples/matmul.tc --options examples/options.yaml -o tuned.yaml
version: 1
sizes:
  - {M: 256, K: 256, N: 256}
  - {M: 32, K: 1024, N: 512}
tuner: {budget: 20, pop_size: 16, seed: 1}
precision: {fast_math: false}
schedule:
  width: {n: 4}  # pins one knob; the tuner searches the others
