#!/usr/bin/env bash
# Both NeuronCores of a trn1.2xlarge: launch/trn1.2xlarge.sh JOB [key=value ...]
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"

# The compiler can be killed for memory on this instance; AWS advises one retry.
export NEURON_PARALLEL_COMPILE_MAX_RETRIES="${NEURON_PARALLEL_COMPILE_MAX_RETRIES:-1}"
torchrun_options=(--nproc_per_node 2)
defaults=(target=trn1)
launch "$@"
