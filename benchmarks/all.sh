#!/usr/bin/env bash
# Reproduces every figure in docs/performance.md, on GPU 0, and writes them there.
#
#     all.sh [--fresh] [--list] [STEP ...]
#
# A run that was stopped, or in which steps failed, goes on with the steps that are left. Once all are done, the next
# run starts afresh. Named steps are run even if they are done. What each printed is kept in .run/STEP.log.
set -euo pipefail
cd "$(dirname "$0")"
trap 'exit 130' INT
python=${PYTHON:-python3}
state=.run

measure() { "$python" measure.py --jobs "${JOBS:-12}" --winners "$state/winners/$step" --json "$@"; }

do_paper() { measure results.json --only paper --budget 12; }
do_memory() { measure results.json --only memory --budget 12; }
do_custom() { measure results.json --only custom --budget 12; }
do_sgemm() { measure results.json --only sgemm --budget 45; }
do_tensor_cores() { measure tensor_cores.json --suite tensor_cores --only half --budget 6; }
do_tensor_shapes() { measure tensor_cores.json --suite tensor_cores --only shapes --sides eager default; }
do_off_by_one() {
    measure results.json --only paper memory custom sgemm --sizes off_by_one --sides default tuned --budget 8
}
do_tenfold() { measure results.json --only paper memory custom sgemm --sizes tenfold --sides default; }
do_shapes() { measure shapes.json --suite shapes --sides eager default; }
do_irregular() { measure irregular.json --suite irregular; }
do_real_ops() { measure real_ops.json --suite real_ops; }
do_field() { measure field.json --suite field; }
do_recurrent() { measure recurrent.json --suite recurrent --sides eager default tuned; }
do_composed() { measure composed.json --suite composed --sides eager default tuned; }
do_convolutions() { measure convolutions.json --suite corpus.convolutions --tf32 --sides eager default; }
do_accuracy() { "$python" accuracy.py; }
do_transformer() { "$python" training.py --suite transformer --sides eager default; }
do_llama() { "$python" ../examples/train_llama.py; }
do_operators() { "$python" operators.py; }
do_training() { "$python" training.py --budget 5; }
do_recomputing() { "$python" recomputing.py; }
do_compiling() { "$python" compiling.py; }
do_cpu() { "$python" cpu.py --threads 2 --budget 10 --json cpu.json; }
do_latency() { "$python" latency.py --jobs 6 --json latency.json; }
do_report() { "$python" report.py; }
do_record() { "$python" record.py timings.jsonl && xz --force --keep timings.jsonl; }
do_fit() { "$python" fit.py timings.jsonl.xz --leave-out; }

reported=(paper memory custom sgemm tensor_cores tensor_shapes off_by_one tenfold shapes cpu latency)
steps=("${reported[@]}" report real_ops field irregular recurrent composed convolutions accuracy operators)
steps+=(training transformer llama recomputing compiling record fit)
declare -A needs=([report]="${reported[*]}" [fit]=record)

# Those of the given steps that are not done.
left() { for each in "$@"; do [[ -e $state/$each.done ]] || echo "$each"; done; }

fresh=false named=()
for argument in "$@"; do
    case $argument in
        --fresh) fresh=true ;;
        --list)
            for step in "${steps[@]}"; do echo "$step $([[ $(left "$step") ]] && echo left || echo done)"; done
            exit
            ;;
        *)
            declare -F "do_$argument" >/dev/null || { echo "no step '$argument'; the steps are ${steps[*]}" >&2; exit 2; }
            named+=("$argument")
            ;;
    esac
done

if $fresh || [[ ! -d $state || -z $(left "${steps[@]}")${named[*]} ]]; then
    rm -rf "$state" timings.jsonl{,.xz} {results,shapes,tensor_cores,cpu,latency}.json
    rm -f {real_ops,field,irregular,recurrent,composed,convolutions}.json
    mkdir "$state"
    echo '*' >"$state/.gitignore"
fi

sources=$(find ../tcjit -type f -not -name '*.pyc' | LC_ALL=C sort | xargs -d '\n' cat | sha256sum)
[[ -e $state/sources ]] || echo "$sources" >"$state/sources"
if [[ $(<"$state/sources") != "$sources" ]]; then
    echo "tcjit has changed since this run began: pass --fresh, or delete benchmarks/$state/sources to mix the two" >&2
    exit 1
fi

failed=()
for step in ${named[*]:-$(left "${steps[@]}")}; do
    # shellcheck disable=SC2086
    if waiting=$(left ${needs[$step]:-}) && [[ $waiting ]]; then
        echo "== $step waits for ${waiting//$'\n'/, }"
        failed+=("$step")
        continue
    fi
    echo "== $step"
    [[ ! -e $state/$step.done ]] || rm -rf "$state/$step.done" "$state/winners/$step"
    if PYTHONUNBUFFERED=1 "do_$step" 2>&1 | tee "$state/$step.log"; then
        touch "$state/$step.done"
    else
        failed+=("$step")
    fi
done
if ((${#failed[@]})); then
    echo "not done: ${failed[*]}; run this again to go on" >&2
    exit 1
fi
