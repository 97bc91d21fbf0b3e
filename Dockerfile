FROM python:3.12-slim-bookworm

# Workers compile the kernels that they try, and the service compiles fallbacks.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc g++ \
    && rm -rf /var/lib/apt/lists/*

COPY . /source
RUN pip install --no-cache-dir uv \
    && UV_PROJECT_ENVIRONMENT=/opt/warptune uv sync --project /source --frozen --no-cache \
        --no-dev --no-editable --extra fleet --extra onnx \
    && useradd --create-home --uid 10001 warptune \
    && install --directory --owner warptune /data

ENV PATH=/opt/warptune/bin:$PATH WARPTUNE_HOME=/data
USER warptune
ENTRYPOINT ["warptune"]
