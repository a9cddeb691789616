name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

jobs:
  release:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}

      - name: Check that the tag is the version of the package and the chart
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "version: $version" charts/relight/Chart.yaml
          grep -Fx "appVersion: $version" charts/relight/Chart.yaml
          {
            echo "VERSION=$version"
            echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}"
          } >>"$GITHUB_ENV"

      - name: Build the wheel
        run: pipx run build

      - name: Publish the image
        uses: docker/build-push-action@v6
        with:
          context: .
          platforms: linux/amd64,linux/arm64
          push: true
          tags: ${{ env.IMAGE }}:${{ env.VERSION }}
          labels: org.opencontainers.image.source=${{ github.server_url }}/${{ github.repository }}

      - name: Publish the chart
        run: |
          yq --inplace '.image.repository = strenv(IMAGE)' charts/relight/values.yaml
          helm package charts/relight --destination chart
          helm push "chart/relight-$VERSION.tgz" "oci://ghcr.io/${GITHUB_REPOSITORY_OWNER,,}/charts"

      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* chart/* --verify-tag --generate-notes
