"""The local files and package metadata by which a machine is known to be a trn1."""

from neuron_po.backends.hardware import AWS_PACKAGES, CHIPS


def machine(root, kind="trn1.2xlarge", devices=1, versions=None):
    """Lay the files under `root`, which then serves as `hardware.ROOT` and as an entry of `sys.path`."""
    (root / "dev").mkdir(parents=True)
    for number in range(devices):
        (root / "dev" / f"neuron{number}").touch()
    (root / "sys/devices/virtual/dmi/id").mkdir(parents=True)
    (root / "sys/devices/virtual/dmi/id/product_name").write_text(f"{kind}\n")
    pins = {name: CHIPS["trn1"].pins[name] for name in AWS_PACKAGES}
    for name, version in (pins if versions is None else versions).items():
        (about := root / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return root
