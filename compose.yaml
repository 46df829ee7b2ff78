# docker compose run --rm verify     starts MinIO, uploads a sample, downloads it and checks the result
# docker compose down --volumes      removes it all
name: storage-initializer

x-initializer: &initializer
  # Built here, under a name that Compose chooses.
  build: .
  read_only: true
  cap_drop: [ALL]
  volumes:
    - models:/mnt/models

services:
  minio:
    image: &minio quay.io/minio/minio:RELEASE.2025-01-20T14-49-07Z
    command: [server, /data]
    environment:
      MINIO_ROOT_USER: &user example-user
      MINIO_ROOT_PASSWORD: &password example-password
    ports:
      - 127.0.0.1:9000:9000

  upload:
    image: *minio
    depends_on: [minio]
    environment:
      MC_HOST_store: http://example-user:example-password@minio:9000
    entrypoint:
      - sh
      - -ec
      - |
        mc ready store
        mc mb --ignore-existing store/models
        echo '{"name": "demo"}' | mc pipe store/models/demo/config.json
        head -c 20000000 /dev/urandom | mc pipe store/models/demo/weights.bin

  download:
    <<: *initializer
    command: [s3://models/demo, /mnt/models]
    environment:
      AWS_ENDPOINT_URL: http://minio:9000
      AWS_ACCESS_KEY_ID: *user
      AWS_SECRET_ACCESS_KEY: *password
    depends_on:
      upload:
        condition: service_completed_successfully

  # Stands where a model server would: it starts only after the download has succeeded.
  verify:
    <<: *initializer
    command: [verify, /mnt/models]
    depends_on:
      download:
        condition: service_completed_successfully

volumes:
  models:
