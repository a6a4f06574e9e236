# From the repository's root: docker build -f deploy/Dockerfile -t roundhouse .

# For a GPU, name a Debian or Ubuntu image that has the vendor's libraries.
ARG BASE=debian:bookworm-slim

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN deploy/release /dist && mkdir /unpacked && tar -xzf /dist/*.tar.gz -C /unpacked --strip-components=1

FROM $BASE
# The newest certificates are the right ones.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /data roundhouse && install -d -o roundhouse -g roundhouse /data
COPY --from=build /unpacked /usr/local
# As in TGI's image. A config has its own `listen`, and ignores PORT.
ENV HF_HOME=/data PORT=80
ENV XDG_CACHE_HOME=/data/cache
USER 10001:10001
WORKDIR /data
VOLUME /data
EXPOSE 80 8000
ENTRYPOINT ["roundhouse", "serve"]
