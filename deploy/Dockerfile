# Untested: this image has not been built.
#
#   docker build -f deploy/Dockerfile -t owlpost .
#   docker run -p 9099:9099 -p 9080:9080 -v owlpost:/data -v ./keys:/keys:ro owlpost standalone --token-keys /keys
FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --locked --path cli --root /installed

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --system --uid 10001 owlpost \
 && install -d -o owlpost /data
COPY --from=build /installed/bin/owlpost /usr/local/bin/
USER 10001
# Beyond loopback, so a server starts only with --token-keys, --tls-client-ca or --allow-unauthenticated.
ENV OWLPOST_LISTEN=0.0.0.0:9099 OWLPOST_HTTP_LISTEN=0.0.0.0:9080 OWLPOST_DATA_DIR=/data
VOLUME /data
EXPOSE 9099 9080
ENTRYPOINT ["owlpost"]
CMD ["standalone"]
