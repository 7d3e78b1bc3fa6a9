# shellcheck shell=bash
# What the launch scripts share. Set `torchrun_options` and `defaults` (overrides), then call `launch "$@"`.

# glibc reads this at start-up; without it the host's memory grows with every thread.
export MALLOC_ARENA_MAX="${MALLOC_ARENA_MAX:-64}"

torchrun_options=()
defaults=()

# launch JOB [key=value ...] [options]: precompile, then train without compiling. With --vary, sweep.
launch() {
  if [[ $# -eq 0 ]]; then
    echo "usage: $0 JOB [key=value ...] [--overwrite] [--vary KEY=A,B,C ...]" >&2
    exit 2
  fi
  local job=$1 command=train overrides=() flags=()
  shift
  while [[ $# -gt 0 ]]; do
    if [[ $1 == --vary || $1 == --vary=* ]]; then command=sweep; fi
    case $1 in
      --vary | --judge | --judge-prompts | --retain | --retain-tolerance)
        flags+=("$1" "${2?$1 needs a value}")
        shift
        ;;
      --*) flags+=("$1") ;;
      *) overrides+=("$1") ;;
    esac
    shift
  done
  local run=(torchrun "${torchrun_options[@]}" -m neuron_po)
  "${run[@]}" precompile "$job" "${defaults[@]}" "${overrides[@]}"
  # exec, so that a spot instance's SIGTERM reaches the ranks.
  exec "${run[@]}" "$command" "$job" "${defaults[@]}" "${overrides[@]}" --require-cache "${flags[@]}"
}
