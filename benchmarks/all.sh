#!/usr/bin/env bash
# Reproduces every figure in docs/performance.md, on GPU 0, and writes them there.
set -euo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}
measure=("$python" measure.py --jobs "${JOBS:-12}" --json results.json)

rm -f timings.jsonl results.json shapes.json irregular.json tensor_cores.json cpu.json
"${measure[@]}" --only paper memory custom --budget 12
"${measure[@]}" --only sgemm --budget 45
tensor_cores=("${measure[@]}" --suite tensor_cores --json tensor_cores.json)
"${tensor_cores[@]}" --only half --budget 6
"${tensor_cores[@]}" --only shapes --sides eager default
"${measure[@]}" --only paper memory custom sgemm --sizes off_by_one --sides default tuned --budget 8
"${measure[@]}" --only paper memory custom sgemm --sizes tenfold --sides default
"${measure[@]}" --suite shapes --sides eager default --json shapes.json
"${measure[@]}" --suite irregular --json irregular.json
"$python" operators.py  # prints its table
"$python" training.py --budget 5  # likewise
"$python" recomputing.py  # likewise
"$python" compiling.py  # likewise
"$python" cpu.py --threads 2 --budget 10 --json cpu.json
"$python" latency.py --jobs 6 --json latency.json
"$python" report.py
"$python" record.py timings.jsonl  # prints each default's time
xz --force timings.jsonl
"$python" fit.py timings.jsonl.xz --leave-out
