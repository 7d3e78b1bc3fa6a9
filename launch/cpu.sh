#!/usr/bin/env bash
# RANKS (default 2) processes on this CPU: launch/cpu.sh JOB [key=value ...]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

torchrun_options=(--standalone --local_addr 127.0.0.1 --nproc_per_node "${RANKS:-2}")
defaults=(backend=cpu target=auto world_size=auto)
launch "$@"
