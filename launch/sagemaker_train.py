"""The entry point of a SageMaker training job, for a request of your own. `neuron-po sagemaker` brings its own."""

from neuron_po.cloud.sagemaker_entry import main

if __name__ == "__main__":
    main()
