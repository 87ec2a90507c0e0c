name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/ci.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: azure/setup-helm@v4
        with:
          version: v4.2.0
      - name: Name the image
        run: |
          : "${REGISTRY:?Set the repository variable REGISTRY; see docs/releasing.md}"
          {
            echo "IMAGE=${REGISTRY,,}/vllm-sink"
            echo "VERSION=${GITHUB_REF_NAME#v}"
          } >>"$GITHUB_ENV"
      - name: Package the chart, if the tag is its version
        run: python3 -m scripts.package_chart "$GITHUB_REF_NAME" "$IMAGE" dist
      - name: Build the wheel
        run: pipx run uv build --wheel --out-dir dist
      - name: Build the image
        run: |
          # vLLM's image does not fit beside the runner's own toolchains.
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup
          docker build --file deploy/Dockerfile --tag "$IMAGE:$VERSION" .
          docker run --rm --entrypoint vllm-sink "$IMAGE:$VERSION" --help
          docker run --rm --entrypoint vllm-router "$IMAGE:$VERSION" --help
      - name: Push the image and the chart
        env:
          LOGIN: ${{ secrets.REGISTRY_USER || github.actor }}
          PASSWORD: ${{ secrets.REGISTRY_PASSWORD || github.token }}
        run: |
          docker login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${IMAGE%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          docker push "$IMAGE:$VERSION"
          helm push dist/*.tgz "oci://${IMAGE%/*}/charts"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          gh release create "$GITHUB_REF_NAME" dist/*.whl dist/*.tgz --verify-tag \
            --notes "The image is $IMAGE:$VERSION. CHANGELOG.md lists the changes."
