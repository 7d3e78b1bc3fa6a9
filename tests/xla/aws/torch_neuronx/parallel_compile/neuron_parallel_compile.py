"""`--command compile` scans the cache, passes over what is done, failed or locked, and exits with its failures."""

import argparse
import os

from neuron_wrapper import cache_folder, compile_module


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--command", choices=["compile"], required=True)
    parser.add_argument("--parallel_compile_workdir")
    parser.parse_args()
    marks = "model.done", "model.log", "model.hlo_module.pb.lock"
    waiting = [
        module for module in sorted(cache_folder().iterdir()) if not any((module / mark).exists() for mark in marks)
    ]
    failures = [compile_module(module) for module in waiting].count(False)
    return failures or int(os.environ.get("STAND_IN_EXIT", 0))
