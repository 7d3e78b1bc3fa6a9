"""Check manifests against the PyTorchJob schema: `make sweep-manifest OPTIONS=kubeflow.org_pytorchjobs.yaml`.

The file is manifests/base/crds/kubeflow.org_pytorchjobs.yaml of kubeflow/training-operator, v1.9.0.
"""

import sys
from pathlib import Path

import jsonschema
from ruamel.yaml import YAML

from neuron_po import load_job
from neuron_po.cloud.kubernetes import EFA_DEVICES, Pods, manifest


def strict(schema):
    """Unknown fields are errors, as under `kubectl apply`."""
    for child in [*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")]:
        if isinstance(child, dict):
            strict(child)
    if "properties" in schema:
        schema["additionalProperties"] = False
    return schema


def main(path):
    definition = YAML(typ="safe").load(Path(path))["spec"]
    (version,) = definition["versions"]
    schema = strict(version["schema"]["openAPIV3Schema"])
    job = load_job({"type": "dpo", "model": "s3://a/b", "dataset": {"train": "s3://a/c"}, "output_dir": "s3://a/d"})
    cases = [Pods("image", instance) for instance in ("trn1.2xlarge", "trn2.3xlarge")]
    cases += [Pods("image", instance, 4, "name", "account", "secret", ["fsx:/fsx"]) for instance in EFA_DEVICES]
    for pods in cases:
        made = manifest(job, pods)
        assert made["apiVersion"] == f"{definition['group']}/{version['name']}"
        assert made["kind"] == definition["names"]["kind"]
        jsonschema.validate(made, schema)
        made["spec"]["pytorchReplicaSpecs"]["Master"]["template"]["spec"]["containers"][0]["comand"] = []
        assert not jsonschema.Draft202012Validator(schema).is_valid(made)
        print(f"{pods.nodes} x {pods.instance}: valid")


if __name__ == "__main__":
    main(*sys.argv[1:])
