# shellcheck shell=bash
# What the launch scripts share. Set `torchrun_options` and `defaults` (overrides), then call `launch "$@"`.

# glibc reads this at start-up; without it the host's memory grows with every thread.
export MALLOC_ARENA_MAX="${MALLOC_ARENA_MAX:-64}"

torchrun_options=()
defaults=()

# launch JOB [key=value ...] [--overwrite]: precompile, then train without compiling.
launch() {
  if [[ $# -eq 0 ]]; then
    echo "usage: $0 JOB [key=value ...] [--overwrite]" >&2
    exit 2
  fi
  local job=$1 word overrides=() flags=()
  shift
  for word in "$@"; do
    if [[ $word == --* ]]; then flags+=("$word"); else overrides+=("$word"); fi
  done
  local run=(torchrun "${torchrun_options[@]}" -m neuron_po)
  "${run[@]}" precompile "$job" "${defaults[@]}" "${overrides[@]}"
  # exec, so that a spot instance's SIGTERM reaches the ranks.
  exec "${run[@]}" train "$job" "${defaults[@]}" "${overrides[@]}" --require-cache "${flags[@]}"
}
