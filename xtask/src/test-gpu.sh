# Runs the GPU tests and the examples. Usage: run.sh [FILTER], an extended regular expression.
# Each runs in a process of its own, so a fault or a hang fails one test and not the rest.
# JOBS (4) is how many run at once, and TIMEOUT (180, or off) how many seconds each may take.
# With BATCH (1) above 1, that many tests share a process, as starting one on a GPU is most of a
# test's time. A test that does not pass there is named, and is run again in a process of its own.
# BACKEND is cuda, opencl (the machine's best platform) or nvidia-opencl.
set -uo pipefail
JOBS=$(tr -d '[:space:]' <<<"${JOBS:-}") TIMEOUT=$(tr -d '[:space:]' <<<"${TIMEOUT:-}")
BATCH=$(tr -d '[:space:]' <<<"${BATCH:-}")
case ${TIMEOUT,,} in false | off | no) TIMEOUT=0 ;; esac
if ! [[ ${JOBS:=4} =~ ^[0-9]+$ && ${TIMEOUT:=180} =~ ^[0-9.]+[smhd]?$ ]]; then
  echo "JOBS must be a whole number, and TIMEOUT seconds or off; they are $JOBS and $TIMEOUT" >&2
  exit 2
fi
if ! [[ ${BATCH:=1} =~ ^[1-9][0-9]*$ ]]; then
  echo "BATCH must be a whole number from 1 up; it is $BATCH" >&2
  exit 2
fi
export STREAM_CORE_BUNDLE=$here TIMEOUT
filter=${1:-.}
logs=$(mktemp -d)
trap 'rm -rf "$logs"' EXIT
export logs

case ${BACKEND:=cuda} in
  cuda) probe=("$here/examples/first-program" cuda) ;;
  opencl | nvidia-opencl) probe=("$here/tests/interop" --ignored --exact --nocapture opencl::opencl::it_opens) ;;
  *) echo "BACKEND must be cuda, opencl or nvidia-opencl; it is $BACKEND" >&2 && exit 2 ;;
esac
if [ "$BACKEND" = nvidia-opencl ]; then
  # Containers often have this driver, and do not list it.
  export OCL_ICD_VENDORS=$logs/vendors/
  mkdir "$OCL_ICD_VENDORS" && echo libnvidia-opencl.so.1 >"$OCL_ICD_VENDORS/nvidia.icd"
fi
if ! said=$(timeout "$TIMEOUT" "${probe[@]}" 2>&1); then
  echo "The tests cannot run on $BACKEND here: $said" >&2
  exit 1
fi
if [ "$BACKEND" = cuda ]; then
  nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>/dev/null
else
  grep -o 'OpenCL on .*' <<<"$said"
fi

has_library() { ldconfig -p 2>/dev/null | grep "$1" >/dev/null || library_on_path "$1"; }
library_on_path() {
  local dir IFS=:
  for dir in ${LD_LIBRARY_PATH:-}; do compgen -G "$dir/$1*" >/dev/null && return; done
  return 1
}
has_python_module() {
  python3 -c "import importlib.util as u; exit(u.find_spec('$1') is None)" 2>/dev/null
}

# Names that need something this host lacks, each with what that is.
lacking=()
has_library libcublas.so || lacking+=('::cublas::|::decode$=cuBLAS')
has_library libnccl.so || lacking+=('::nccl::=NCCL')
has_python_module torch || lacking+=('::pytorch::|^transformers::=PyTorch')
has_python_module transformers || lacking+=('^transformers::=transformers')
has_python_module triton || lacking+=('::on_gpu::triton_=Triton')
has_library libnvrtc.so.13 || lacking+=('::on_gpu::nvrtc_=NVRTC 13')
command -v nvcc >/dev/null || lacking+=('::on_gpu::nvcc_=nvcc')
command -v python3 >/dev/null || lacking+=('::on_gpu::(nvcc|nvrtc)_=Python')
command -v compute-sanitizer >/dev/null || lacking+=('^sanitizer::=compute-sanitizer')

run_one() {
  local name=$1 group=${1%%::*} item=${1#*::} command status lack
  case $group in
    example) command=("$STREAM_CORE_BUNDLE/examples/$item" cuda) ;;
    sanitizer) command=(compute-sanitizer --error-exitcode 1 "$STREAM_CORE_BUNDLE/examples/$item" cuda) ;;
    *) command=("$STREAM_CORE_BUNDLE/tests/$group" --ignored --exact --nocapture "$item") ;;
  esac
  if [ "$name" = sanitizer::decoder ]; then
    command=(compute-sanitizer --error-exitcode 1 "$STREAM_CORE_BUNDLE/tests/graphs" --ignored
      --test-threads=1 --exact decoder::cuda::a_step_that_launches_early_equals_an_eager_one
      decoder::cuda::a_planned_step_equals_an_eager_one_and_patches_only_the_position)
  fi
  timeout --kill-after 5 "$TIMEOUT" "${command[@]}" >"$logs/$name.log" 2>&1 </dev/null
  status=$?
  if [ $status = 0 ]; then
    echo "ok      $name"
    if [ "$group" = example ]; then sed 's/^/          /' "$logs/$name.log"; fi
    mv "$logs/$name.log" "$logs/$name.passed"
  elif [ $status = 101 ] && lack=$(grep -m1 '^SKIPPED: ' "$logs/$name.log"); then
    echo "skipped $name (${lack#SKIPPED: })"
    mv "$logs/$name.log" "$logs/$name.skipped"
  else
    [ $status = 124 ] && echo "timed out after $TIMEOUT s" >>"$logs/$name.log"
    echo "FAILED  $name (status $status)"
  fi
}

# Runs some tests of one program in one process.
run_batch() {
  local name output said lack
  [ $# = 1 ] && { run_one "$1"; return; }
  output=$(timeout --kill-after 5 "$TIMEOUT" "$STREAM_CORE_BUNDLE/tests/${1%%::*}" --ignored --exact \
    --test-threads=1 "${@#*::}" 2>/dev/null </dev/null)
  for name; do
    said=$(sed -n "/^---- ${name#*::} stdout ----$/,/^---- /p" <<<"$output")
    if grep -qxF "test ${name#*::} ... ok" <<<"$output"; then
      echo "ok      $name" && touch "$logs/$name.passed"
    elif lack=$(grep -m1 '^SKIPPED: ' <<<"$said"); then
      echo "skipped $name (${lack#SKIPPED: })" && touch "$logs/$name.skipped"
    else
      echo "again   $name ($(grep -m1 -A1 'panicked at' <<<"$said" | tail -n +2 | cut -c -200))"
      run_one "$name"
    fi
  done
}
export -f run_one run_batch

# Puts up to BATCH tests of one program on each line.
in_batches() {
  awk -F :: -v most="$BATCH" '
    NR > 1 { printf "%s", ($1 == program && $1 != "sanitizer" && ++count < most) ? " " : "\n" }
    $1 != program || count == most { program = $1; count = 0 }
    { printf "%s", $0 }'
}

names() {
  local file
  for file in "$here"/tests/*; do
    "$file" --list --ignored --format terse | sed -n "s/^\(.*\): test$/${file##*/}::\1/p"
  done
  for file in "$here"/examples/*; do
    echo "example::${file##*/}"
    echo "sanitizer::${file##*/}"
  done
  echo sanitizer::decoder
}

# A test is for OpenCL if it is in a module of that name.
of_backend() { if [ "$BACKEND" = cuda ]; then grep -v ::opencl::; else grep ::opencl::; fi; }

together=() alone=() skipped=0
while read -r name; do
  for lack in "${lacking[@]}"; do
    if [[ $name =~ ${lack%=*} ]]; then
      echo "skipped $name (needs ${lack##*=})"
      skipped=$((skipped + 1))
      continue 2
    fi
  done
  if [[ $name =~ (^|[:_])alone($|[:_])|^example:: ]]; then alone+=("$name"); else together+=("$name"); fi
done < <(names | of_backend | grep -E -- "$filter")

printf '%s\n' "${together[@]}" | in_batches | xargs -r -P "$JOBS" -L 1 bash -c 'run_batch "$@"' _
for name in "${alone[@]}"; do run_one "$name"; done

shopt -s nullglob
for log in "$logs"/*.log; do
  printf '\n---- %s\n' "$(basename "$log" .log)"
  cat "$log"
done
passed=("$logs"/*.passed) refused=("$logs"/*.skipped)
failed=$((${#together[@]} + ${#alone[@]} - ${#passed[@]} - ${#refused[@]}))
skipped=$((skipped + ${#refused[@]}))
printf '\n%d passed, %d failed, %d skipped\n' "${#passed[@]}" "$failed" "$skipped"
[ "$failed" = 0 ] && [ "${#passed[@]}" -gt 0 ]
