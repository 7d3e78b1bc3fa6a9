# neuron-po for trn1, on AWS's image of Neuron SDK 2.28. From the repository's root:
#   docker build -f launch/Dockerfile -t neuron-po .
# For Trn2, add:
#   --build-arg CHIP=trn2
ARG CHIP=trn1

FROM public.ecr.aws/neuron/pytorch-training-neuronx:2.9.0-neuronx-py312-sdk2.28.0-ubuntu24.04 AS trn1
# An environment of its own, as the image's other packages pin versions against ours.
RUN python -m venv /opt/neuron-po
ENV PATH=/opt/neuron-po/bin:$PATH
COPY neuron_po/cloud/constraints-xla.txt /opt/constraints-xla.txt
ENV PIP_CONSTRAINT=/opt/constraints-xla.txt

FROM public.ecr.aws/neuron/torch-neuronx:2.14.0-neuronx-py314-sdk2.33.0-ubuntu26.04 AS trn2

FROM ${CHIP}
ARG CHIP
COPY pyproject.toml README.md LICENSE /tmp/neuron-po/
COPY neuron_po /tmp/neuron-po/neuron_po
RUN pip install --no-cache-dir --extra-index-url https://pip.repos.neuron.amazonaws.com "/tmp/neuron-po[${CHIP},s3]" \
 && rm -r /tmp/neuron-po
ENV MALLOC_ARENA_MAX=64
WORKDIR /scratch
HEALTHCHECK NONE
ENTRYPOINT []
CMD ["neuron-po", "doctor"]
