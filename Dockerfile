# See docs/install.md.

FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin keelstore && strip target/release/keelstore

FROM debian:bookworm-slim
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --system --uid 7480 keelstore \
 && install -d -o keelstore /data
COPY --from=build /source/target/release/keelstore /usr/local/bin/
USER keelstore
# These are beyond loopback, so the first start needs KEELSTORE_ADMIN_PASSWORD.
ENV KEELSTORE_DATA=/data \
    KEELSTORE_HTTP=0.0.0.0:7480 \
    KEELSTORE_PG=0.0.0.0:7432 \
    KEELSTORE_FLIGHT=0.0.0.0:7481
VOLUME /data
EXPOSE 7480 7432 7481
ENTRYPOINT ["keelstore"]
CMD ["serve"]
