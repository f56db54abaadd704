#!/usr/bin/env bash
# Reproduces every figure in docs/performance.md, on GPU 0. BUDGET is the tuning time for each workload.
set -euo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}
targeted=(--only paper memory custom sgemm)
measure=("$python" measure.py --jobs "${JOBS:-12}" --budget "${BUDGET:-12}" --json results.json)

rm -f results.json
"${measure[@]}" "${targeted[@]}"
"${measure[@]}" --only linear_relu_half conv_half attention_half --sides eager default
"${measure[@]}" "${targeted[@]}" --sizes off_by_one --sides default tuned
"${measure[@]}" "${targeted[@]}" --sizes tenfold --sides default
"$python" latency.py --jobs 6 --json latency.json
"$python" report.py
