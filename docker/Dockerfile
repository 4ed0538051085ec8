# Targets: gpu, cpu, llama and client. Build from the top of the checkout, or with ci/images.
ARG PYTHON_IMAGE=docker.io/library/python:3.11-slim-bookworm
ARG VLLM_IMAGE=docker.io/vllm/vllm-openai:v0.36.0

FROM ${PYTHON_IMAGE} AS wheel
WORKDIR /src
COPY LICENSE MANIFEST.in README.md pyproject.toml setup.py ./
COPY controllers controllers
COPY aici_bench aici_bench
COPY pyaici pyaici
COPY vllm_aici vllm_aici
RUN python3 -m pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


FROM ${PYTHON_IMAGE} AS client
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir /wheel/*.whl \
    && useradd --uid 10001 --create-home aici
COPY examples /home/aici/examples
USER 10001
WORKDIR /home/aici
HEALTHCHECK CMD ["aici", "--help"]
ENTRYPOINT ["aici"]
CMD ["--help"]


FROM ${PYTHON_IMAGE} AS cpu
# g++ stays in the image: vLLM compiles its CPU sampler at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ patch \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /opt/aici
COPY ci/common.sh ci/setup ci/build-vllm-cpu ci/
COPY patches patches
RUN PIP_NO_CACHE_DIR=1 VLLM_AICI_CACHE=/opt/aici VLLM_AICI_DEVICE=cpu ci/setup --only-vllm
ENV PATH=/opt/aici/venv/bin:$PATH
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir /wheel/*.whl \
    && useradd --uid 10001 --create-home aici
COPY docker/health.py docker/serve.sh /opt/aici/
COPY examples /opt/aici/examples
ENV HOME=/home/aici HEALTH_PORT=8000
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python3", "/opt/aici/health.py"]
ENV SERVE_FLAGS="--block-size=32 --enforce-eager"
ENTRYPOINT ["/opt/aici/serve.sh"]


FROM ${PYTHON_IMAGE} AS llama-build
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY ci/llama.cmake /
# Not tuned to the machine that builds it: on x86-64 this needs AVX2, and no more.
ENV CMAKE_ARGS="-DGGML_NATIVE=OFF -DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=/llama.cmake"
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m venv /opt/aici/venv \
    && /opt/aici/venv/bin/pip install --no-cache-dir "$(echo /wheel/*.whl)[llama]"


FROM ${PYTHON_IMAGE} AS llama
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home aici
WORKDIR /opt/aici
COPY --from=llama-build /opt/aici/venv venv
COPY docker/health.py ./
COPY examples examples
ENV PATH=/opt/aici/venv/bin:$PATH HOME=/home/aici HEALTH_PORT=8000
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python3", "/opt/aici/health.py"]
# Inside a container, the loopback address could not be published.
ENTRYPOINT ["aici", "serve", "--host=0.0.0.0"]


FROM ${VLLM_IMAGE} AS gpu
WORKDIR /opt/aici
RUN --mount=from=wheel,source=/wheel,target=/wheel \
    python3 -m pip install --no-cache-dir /wheel/*.whl \
    && useradd --uid 10001 --create-home aici
COPY docker/health.py docker/serve.sh /opt/aici/
COPY examples /opt/aici/examples
ENV HOME=/home/aici HEALTH_PORT=8000
USER 10001
EXPOSE 8000
HEALTHCHECK --start-period=10m CMD ["python3", "/opt/aici/health.py"]
ENTRYPOINT ["/opt/aici/serve.sh"]
