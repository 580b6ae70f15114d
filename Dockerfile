# UNBUILT: no image has been built from this file yet. docs/installing.md says how to use it.

FROM python:3.12-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
# For Ray or PyTorch: --build-arg EXTRAS='[ray]'
ARG EXTRAS=""
RUN python -m venv /opt/skipstone && /opt/skipstone/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/skipstone /opt/skipstone
RUN useradd --create-home --uid 1000 skipstone && install -d -o skipstone /cache
USER skipstone
ENV PATH=/opt/skipstone/bin:$PATH HF_HOME=/cache/huggingface SKIPSTONE_CACHE=/cache/skipstone
VOLUME /cache
EXPOSE 8000
# The first start downloads and packs the model.
HEALTHCHECK --start-period=20m --timeout=10s \
  CMD ["python", "-c", "import http.client as h, sys; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["skipstone", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-360M-Instruct"]
