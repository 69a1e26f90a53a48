ARG BASE=python:3.11-slim-bookworm

FROM ${BASE} AS build
COPY . /source
RUN python3 -m venv /opt/tdserve \
    && /opt/tdserve/bin/pip install --no-cache-dir --constraint /source/requirements.lock "/source[postgres]"

FROM ${BASE}
COPY --from=build /opt/tdserve /opt/tdserve
RUN useradd --uid 10001 tdserve && install --directory --owner tdserve /data /var/cache/tdserve
USER 10001
WORKDIR /data
ENV PATH=/opt/tdserve/bin:$PATH \
    NUMBA_CACHE_DIR=/var/cache/tdserve \
    TDSERVE_HOST=0.0.0.0 \
    TDSERVE_PORT=8000

# The cache is keyed by processor. On another kind, the server compiles again when it starts.
RUN python -c "import tdserve.api.server, tdserve.learning.kernels.jit as j; j.compile_all()"

EXPOSE 8000
HEALTHCHECK --interval=5s --timeout=5s --start-period=3m \
    CMD no_proxy=127.0.0.1 python -c "import urllib.request as r; r.urlopen('http://127.0.0.1:$TDSERVE_PORT/healthz')"
ENTRYPOINT ["tdserve"]
CMD ["serve"]
