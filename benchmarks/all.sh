#!/usr/bin/env bash
# Runs every benchmark on GPU 0, and writes the marked tables of the docs. BUDGET is the seconds of each tuning.
#
#     all.sh [--fresh] [--list] [STEP ...]
#
# A run that was stopped, or in which steps failed, goes on with the rows that are left. Once all are done, the next
# run starts afresh. Named steps are run even if they are done. Each keeps its log, rows and winners in .run/STEP.*.
set -euo pipefail
cd "$(dirname "$0")"
trap 'exit 130' INT
python=${PYTHON:-python3}
state=.run

budget=(--budget "${BUDGET:-4}")
measure() { "$python" measure.py --jobs "${JOBS:-14}" "${budget[@]}" --winners "$state/$step.winners" --json "$state/$step.json" "$@"; }
training() { "$python" training.py "${budget[@]}" --json "$state/$step.json" "$@"; }
three=(--suite workloads real_ops field)
first=(--only paper memory custom dense)

do_tune() { measure "${three[@]}" --tune-only; }
do_suites() { measure "${three[@]}" --winners "$state/tune.winners"; }
do_forms() { measure --suite irregular recurrent composed --sides eager default tuned; }
do_shapes() { measure --suite shapes tensor_cores --sides eager default; }
do_convolutions() { measure --suite corpus.convolutions --tf32 --sides eager default; }
do_off_by_one() { measure "${first[@]}" --sizes off_by_one --sides default; }
do_tenfold() { measure "${first[@]}" --sizes tenfold --sides default; }
do_accuracy() { "$python" accuracy.py; }
# The peers of attention are compiled or fused already, and searching for their kernels takes minutes.
do_transformer() {
    training --suite transformer --only swiglu linear_loss --sides eager compile default &&
        training --suite transformer --sides eager default
}
do_scan_gradient() { training --suite recurrent --only selective_scan --sides default; }
do_first_calls() { "$python" first_calls.py --jobs 3; }
do_llama() { "$python" ../examples/train_llama.py; }
do_operators() { "$python" operators.py "${budget[@]}" --winners "$state/$step.winners"; }
do_training() { training; }
do_recomputing() { "$python" recomputing.py; }
do_compiling() { "$python" compiling.py; }
do_cpu() { "$python" cpu.py --threads 2 --budget 10 --json "$state/$step.json"; }
do_latency() { "$python" latency.py --jobs 6 --json "$state/$step.json"; }
do_report() { "$python" report.py; }
do_fit() { "$python" fit.py --leave-out; }

on_gpu=(
    tune suites forms shapes convolutions off_by_one tenfold operators accuracy
    training transformer llama scan_gradient recomputing latency first_calls
)
reported=("${on_gpu[@]}" cpu compiling)
steps=("${reported[@]}" report fit)
declare -A needs=([report]="${reported[*]}" [suites]=tune)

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
    rm -rf "$state"
    mkdir "$state"
    echo '*' >"$state/.gitignore"
fi

# One run has one version of tcjit and one kind of GPU.
keep() {
    [[ -e $state/$1 ]] || echo "$2" >"$state/$1"
    [[ $(<"$state/$1") != "$2" ]] || return 0
    echo "this run began with another $1: pass --fresh, or delete benchmarks/$state/$1 to mix the two" >&2
    exit 1
}
keep version "$(find ../tcjit -type f -not -name '*.pyc' | LC_ALL=C sort | xargs -d '\n' cat | sha256sum)"
if gpu=$(nvidia-smi --id=0 --query-gpu=name --format=csv,noheader 2>/dev/null); then keep gpu "$gpu"; fi

failed=()
for step in ${named[*]:-$(left "${steps[@]}")}; do
    # shellcheck disable=SC2086
    if waiting=$(left ${needs[$step]:-}) && [[ $waiting ]]; then
        echo "== $step waits for ${waiting//$'\n'/, }"
        failed+=("$step")
        continue
    fi
    echo "== $step"
    [[ ! -e $state/$step.done ]] || rm -rf "$state/$step".*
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
