# make dist && docker build -f deploy/kubernetes/example/Dockerfile -t p2pd-example .
FROM python:3.12-slim
RUN pip install --no-cache-dir numpy torch
COPY dist/*.whl /wheels/
RUN pip install --no-cache-dir --no-index --find-links /wheels p2pd-tensor
COPY examples /examples
WORKDIR /examples
USER 1000:1000
