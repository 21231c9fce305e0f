# MinIO for development. Its makers no longer publish an image, so this takes conda-forge's static build.
#
#   docker build -f packaging/minio.Containerfile -t ckpt-sync-minio:dev packaging
ARG MINIO=conda

FROM condaforge/miniforge3 AS conda
RUN conda create --yes --prefix /minio --override-channels --channel conda-forge minio-server=2025.01.20 && cp /minio/bin/minio /out

# For a `minio` in the build's context.
FROM scratch AS prebuilt
COPY minio /out

FROM ${MINIO} AS binary

FROM scratch
COPY --from=binary /out /minio
ENV HOME=/data MINIO_UPDATE=off MINIO_BROWSER=off
ENTRYPOINT ["/minio", "server", "--address", ":9000", "/data/buckets"]
