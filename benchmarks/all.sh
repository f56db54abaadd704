#!/usr/bin/env bash
# Runs every benchmark on GPU 0, and writes the marked tables of the docs. BUDGET is the seconds of each tuning.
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

measure() { "$python" measure.py --jobs "${JOBS:-14}" --budget "${BUDGET:-5}" --winners "$state/winners/$step" --json results.json "$@"; }
three=(--suite workloads real_ops field)
first=(--only paper memory custom dense)

do_tune() { measure "${three[@]}" --tune-only; }
do_suites() { measure "${three[@]}" --winners "$state/winners/tune"; }
do_forms() { measure --suite irregular recurrent composed --sides eager default tuned; }
do_shapes() { measure --suite shapes tensor_cores --sides eager default; }
do_convolutions() { measure --suite corpus.convolutions --tf32 --sides eager default; }
do_off_by_one() { measure "${first[@]}" --sizes off_by_one --sides default tuned; }
do_tenfold() { measure "${first[@]}" --sizes tenfold --sides default; }
do_accuracy() { "$python" accuracy.py; }
transformer() { "$python" training.py --suite transformer --json transformer.json "$@"; }
# The peers of attention are compiled or fused already, and searching for their kernels takes minutes.
do_transformer() { transformer --sides eager default && transformer --only swiglu linear_loss --sides compile; }
do_scan_gradient() { "$python" training.py --suite recurrent --only selective_scan --sides default; }
do_first_calls() { "$python" first_calls.py --jobs 3; }
do_llama() { "$python" ../examples/train_llama.py; }
do_operators() { "$python" operators.py; }
do_training() { "$python" training.py --budget 5 --json training.json; }
do_recomputing() { "$python" recomputing.py; }
do_compiling() { "$python" compiling.py; }
do_cpu() { "$python" cpu.py --threads 2 --budget 10 --json cpu.json; }
do_latency() { "$python" latency.py --jobs 6 --json latency.json; }
do_report() { "$python" report.py; }
do_fit() { "$python" fit.py --leave-out; }

reported=(tune suites forms shapes convolutions off_by_one tenfold training transformer cpu latency)
steps=("${reported[@]}" report accuracy operators llama scan_gradient recomputing compiling first_calls fit)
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
    rm -rf "$state" {results,training,transformer,cpu,latency}.json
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
