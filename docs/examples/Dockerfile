# From the top of the repository: docker build -f docs/examples/Dockerfile -t fairing .
FROM rust:1.100-bookworm AS build
COPY . /source
RUN cargo install --locked --path /source/host --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && install -d -o 65534 /var/lib/fairing
COPY --from=build /usr/local/bin/fairing /usr/local/bin/
USER 65534
ENTRYPOINT ["fairing"]
CMD ["run", "-c", "/etc/fairing/fairing.toml", "--state-dir", "/var/lib/fairing", "--metrics", "0.0.0.0:9464"]
