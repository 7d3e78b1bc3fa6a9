"""`neuron-po sagemaker --submit` or, with --dry-run, `neuron-po sagemaker`."""

import sys

from neuron_po.cli import main

if __name__ == "__main__":
    words = [word for word in sys.argv[1:] if word != "--dry-run"]
    sys.argv[1:] = ["sagemaker", *words, *([] if "--dry-run" in sys.argv else ["--submit"])]
    main()
