#!/usr/bin/env bash
# All 32 NeuronCores of a trn1.32xlarge: launch/trn1.32xlarge.sh JOB [key=value ...]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

torchrun_options=(--nproc_per_node 32)
defaults=(target=trn1)
launch "$@"
