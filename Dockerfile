FROM python:3.11-slim AS build
# "[torch]" adds the 5 GB that an encoder needs if it is not a Llama or a Qwen2.
ARG EXTRAS=""
ENV PATH=/opt/proberoute/bin:$PATH HF_HOME=/opt/huggingface ORT_DISABLE_TELEMETRY=1 PIP_NO_CACHE_DIR=1
RUN python3 -m venv /opt/proberoute
COPY . /src
RUN pip install "/src$EXTRAS"
# One decision downloads the encoder, so that a container starts with no network.
RUN proberoute route "What is the capital of France?"

FROM python:3.11-slim
ENV PATH=/opt/proberoute/bin:$PATH HF_HOME=/opt/huggingface ORT_DISABLE_TELEMETRY=1 PROBEROUTE_DATA=/data
RUN useradd --uid 10001 --create-home proberoute && install -d -o proberoute /models && install -d -o proberoute -m 700 /data
COPY --from=build /opt/proberoute /opt/proberoute
COPY --from=build --chown=10001 /opt/huggingface /opt/huggingface
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=15s --start-period=5m CMD ["python3", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/readyz'); assert c.getresponse().status == 200"]
ENTRYPOINT ["proberoute"]
CMD ["serve", "--host", "0.0.0.0"]
