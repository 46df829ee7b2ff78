# Any Debian-based image with Python 3.11 or later as `python3`.
ARG BASE_IMAGE=docker.io/library/python:3.11-slim-bookworm
# "bundled" uses the libcurl and OpenSSL in pycurl's wheel. "system" builds pycurl against the base's.
ARG LIBCURL=bundled

FROM ${BASE_IMAGE} AS build
# What the base lacks for building: "python3-dev python3-venv" where its Python is Debian's own.
ARG BUILD_PACKAGES=""
ARG LIBCURL
# The compiler is for gssapi (Kerberised HDFS), the one dependency with no wheel, and for LIBCURL=system.
RUN case "$LIBCURL" in \
        bundled) headers="" ;; \
        system) headers="libcurl4-openssl-dev libssl-dev" ;; \
        *) echo "LIBCURL must be bundled or system" >&2; exit 1 ;; \
    esac \
    && apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        gcc libc6-dev libkrb5-dev $headers ${BUILD_PACKAGES}

COPY requirements/runtime.txt /tmp/runtime.txt
RUN python3 -m venv /opt/venv \
    && CFLAGS="-O1 -g0 -s" /opt/venv/bin/pip install --no-cache-dir --no-compile --require-hashes \
        $(test "$LIBCURL" = bundled || echo --no-binary=pycurl) --requirement /tmp/runtime.txt \
    && /opt/venv/bin/pip uninstall --yes pip setuptools

COPY LICENSE /storage-initializer/
COPY scripts/initializer-entrypoint /storage-initializer/scripts/
COPY initializer /tmp/initializer
# botocore describes some 400 services; S3, ECR and those that hand out credentials are enough.
# The root is read-only at run time, so bytecode is compiled now, in a form that ignores timestamps.
RUN packages="$(/opt/venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')" \
    && mv /tmp/initializer "$packages" \
    && find "$packages/botocore/data" -mindepth 1 -maxdepth 1 -type d \
        ! -name s3 ! -name "ecr*" ! -name sts ! -name sso ! -name sso-oidc ! -name signin -exec rm -r {} + \
    && /opt/venv/bin/python -m compileall -q -j 0 --invalidation-mode unchecked-hash "$packages" \
    && chmod +x /storage-initializer/scripts/initializer-entrypoint \
    && chmod -R a+rX,go-w /opt/venv /storage-initializer


FROM ${BASE_IMAGE}
ARG LIBCURL
# The official Python images ship the standard library without bytecode.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates libgssapi-krb5-2 $(test "$LIBCURL" = bundled || echo libcurl4) \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/*.bin \
    && python3 -m compileall -q -f -j 0 --invalidation-mode unchecked-hash \
        -x '/(site-packages|test|tests|idlelib|lib2to3|tkinter|turtledemo|pydoc_data)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && install -d -m 0777 /mnt/models \
    && ln -s /storage-initializer/scripts/initializer-entrypoint /usr/local/bin/storage-initializer

COPY --from=build /opt/venv /opt/venv
COPY --from=build /storage-initializer /storage-initializer

LABEL org.opencontainers.image.title="storage-initializer" \
    org.opencontainers.image.description="Puts one verified, loadable version of a model on disk" \
    org.opencontainers.image.licenses="Apache-2.0"
ENV LANG=C.UTF-8
# A number, so that Kubernetes can check runAsNonRoot. Any other UID works as well.
USER 1000:1000
ENTRYPOINT ["/storage-initializer/scripts/initializer-entrypoint"]
