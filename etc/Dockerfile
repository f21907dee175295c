# From the repository's root: docker build -f etc/Dockerfile -t scion-a2a-bridge .

FROM python:3.15-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE etc/constraints.txt ./
COPY bridge bridge
COPY plugin_rpc plugin_rpc
RUN python -m venv /opt/scion-a2a-bridge \
    && /opt/scion-a2a-bridge/bin/pip install --no-cache-dir -c constraints.txt ".[postgres,gcp,otel]"

FROM python:3.15-slim
RUN useradd --uid 1000 --user-group --no-create-home --home-dir /var/lib/scion-a2a-bridge \
        --shell /usr/sbin/nologin bridge \
    && install -d -o bridge -g bridge -m 0700 /var/lib/scion-a2a-bridge
COPY --from=build /opt/scion-a2a-bridge /opt/scion-a2a-bridge
ENV PATH=/opt/scion-a2a-bridge/bin:$PATH
USER 1000:1000
WORKDIR /var/lib/scion-a2a-bridge
VOLUME /var/lib/scion-a2a-bridge
EXPOSE 8443 9090
# It finds /etc/scion-a2a-bridge/scion-a2a-bridge.yaml by itself.
ENTRYPOINT ["scion-a2a-bridge"]
